"""Bringing an image to the size that a detector wants, by the rules of transformers' image processors."""

from collections.abc import Mapping

from PIL import Image

_LEAST = 32  # A backbone shrinks an image this many times.


def resized(image: Image.Image, resize: Mapping[str, int] | None) -> Image.Image:
    """`resize` has a `width` and a `height`, or else a `shortest_edge`, a `longest_edge` and their `multiple`."""
    if not resize:
        return image
    if "width" in resize:
        return image.resize((resize["width"], resize["height"]), Image.Resampling.BILINEAR)
    short, long = sorted(image.size)
    target = min(resize["shortest_edge"], resize["longest_edge"] * short / long)
    sides = (round(target), int(target * long / short)) if round(target) != short else (short, long)
    short, long = (max(_LEAST, side - side % resize.get("multiple", 1)) for side in sides)
    return image.resize((short, long) if image.width < image.height else (long, short), Image.Resampling.BILINEAR)
