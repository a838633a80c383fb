"""Pictures of images with their boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw

from framework.tasks.common.drawing import class_colour, load_font, shortened, side_by_side

_WIDTH, _HEIGHT = 632, 302  # Two of these with their names fill a picture of the report, so the text is not scaled.


def draw_objects(
    image: Image.Image, objects: Mapping[str, Sequence[Mapping[str, Any]]], classes: Sequence[str]
) -> Image.Image:
    """Draw the image once for each list of objects, side by side. Boxes that scores ignore have a thin line."""
    scale, font, pictures = min(_WIDTH / image.width, _HEIGHT / image.height), load_font(), {}
    small = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    for name, listed in objects.items():
        pictures[name] = small.copy()
        pen = ImageDraw.Draw(pictures[name])
        for own in reversed(listed):  # The most confident ones come first, and should lie on top.
            box, colour = [edge * scale for edge in own["box"]], class_colour(classes.index(own["label"]))
            flags = [flag for flag in ("crowd", "difficult") if flag in own]
            pen.rectangle(box, outline=colour, width=1 if flags else 2)
            text = " ".join([shortened(own["label"], 20), *flags, *([f"{own['score']:.2f}"] if "score" in own else [])])
            width = pen.textlength(text, font) + 4
            left, top = max(0, min(box[0], small.width - width)), max(0, box[1] - 13)
            pen.rectangle([left, top, left + width, top + 13], fill=colour)
            is_light = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 130
            pen.text((left + 2, top), text, "black" if is_light else "white", font)
    return side_by_side(pictures)
