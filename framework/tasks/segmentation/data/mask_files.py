"""The values in a mask's file, before anything is known of what they mean.

A pixel's value is a palette's index, a grey level or a colour. In configs, messages and stored runs it is text, such as
`255` or `#804080`. A colour that is grey counts as its level, so a mask means the same when it is saved as RGB.
"""

import re
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from framework.data.processors.image_io import UNREADABLE, open_image, orientation_of, reason_of
from framework.data.processors.orientation import AnnotatedOn, frame_of

Values = NDArray[Any]

_COLOURS = 2**32  # In an array, the codes of colours start here, above all that a file of grey levels can hold.
_FEW_LEVELS = 16  # Blurring gives more values than this, and a mask with no more is not examined.
_UNBLUR = "Save it again as PNG from its source or, for two classes, set dataset.threshold=128"


class Contents(TypedDict, total=False):
    """What the one reading of a mask before training has found. It is kept with the mask's row."""

    size: list[int]  # The width and the height of the upright image.
    turn: int | None  # Pillow's number for the turn that makes the mask upright.
    values: list[str]
    pixels: list[int]  # The number of pixels that have each value.
    colours: list[str]  # If the file has a palette, the colour of each value.
    is_drawn: bool  # The file was drawn from outlines. It holds places in `values`, which are the names of categories.


def survey(image: Path | bytes, mask: Path | bytes, annotated_on: AnnotatedOn, is_thresholded: bool) -> Contents:
    """Check a mask against its image, and count its values. This raises ValueError for one that cannot be used."""
    with _opened(mask) as file:
        own = frame_of(mask, None, "stored")  # A mask that EXIF turns too is upright once it is loaded.
        frame = frame_of(image, own.upright_size, annotated_on if own.turn is None else "upright")
        is_lossy, picture = file.format in ("JPEG", "MPO"), _loaded(file, mask)
        values = _values_of(picture, False, is_thresholded)
    codes, pixels = distinct(values)
    if not is_thresholded and is_lossy and len(codes) > 1 and codes.tolist() != [0, 255]:
        raise ValueError(f"it is a JPEG, whose compression has blurred it into {len(codes):,} values. {_UNBLUR}")
    if not is_thresholded and len(codes) > _FEW_LEVELS and (thin := _thin_values(values, codes)):
        raise ValueError(f"it is blurred: {thin:,} of its {len(codes):,} values lie only along edges. {_UNBLUR}")
    contents: Contents = {
        "size": list(frame.upright_size),
        "turn": frame.turn,
        "values": list(map(name_of, codes.tolist())),
        "pixels": pixels.tolist(),
    }
    if picture.mode == "P" and not is_thresholded:
        contents["colours"] = list(map(name_of, _palette_of(picture)[codes].tolist()))
    return contents


def read_values(mask: Path | bytes, turn: int | None, by_colour: bool, is_thresholded: bool) -> Values:
    with _opened(mask) as file:
        picture = _loaded(file, mask)
        picture = picture if turn is None else picture.transpose(Image.Transpose(turn))
        return _values_of(picture, by_colour, is_thresholded)


def distinct(values: Values) -> tuple[Values, Values]:
    """Return the values that occur, in order, and how often each does."""
    if values.dtype not in (np.uint8, np.uint16):
        return np.unique(values, return_counts=True)
    counts = np.bincount(values.ravel())
    return np.flatnonzero(counts), counts[counts > 0]


def resized_mask(numbers: Values, size: tuple[int, int]) -> Values:
    """Take the nearest pixel, since the mean of two classes' numbers would be a third class."""
    if numbers.shape == size[::-1]:
        return numbers
    return np.array(Image.fromarray(numbers.astype(np.int32)).resize(size, Image.Resampling.NEAREST), np.int16)


def name_of(code: int) -> str:
    return f"#{code - _COLOURS:06x}" if code >= _COLOURS else str(code)


def as_value(given: int | str) -> str:
    """Spell a value of the config as `name_of` does."""
    if not re.fullmatch("#[0-9a-fA-F]{6}", text := str(given)):
        return text
    return name_of(int(_codes(np.array(list(bytes.fromhex(text[1:])), np.uint8))))


def _opened(mask: Path | bytes) -> Image.Image:
    try:
        return open_image(mask)
    except UNREADABLE as error:
        raise ValueError(f"the mask cannot be read: {reason_of(error, mask)}") from None


def _loaded(file: Image.Image, mask: Path | bytes) -> Image.Image:
    try:
        file.load()
        return ImageOps.exif_transpose(file) if orientation_of(file) != 1 else file
    except UNREADABLE as error:
        raise ValueError(f"the mask cannot be read: {reason_of(error, mask)}") from None


def _values_of(picture: Image.Image, by_colour: bool, is_thresholded: bool) -> Values:
    """Under a threshold, a colour counts by its brightest channel."""
    if picture.mode == "P" and not is_thresholded:
        return _palette_of(picture)[np.asarray(picture)] if by_colour else np.asarray(picture)
    if picture.mode == "F":
        if ((real := np.asarray(picture)) % 1 != 0).any():
            raise ValueError("it holds fractions, and a mask holds whole numbers")
        return real.astype(np.int32)
    if picture.mode in ("1", "L") or picture.mode.startswith("I"):
        return np.asarray(picture.convert("L") if picture.mode == "1" else picture)
    pixels = np.asarray(picture.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() < 255:  # An editor's layer: what is not painted is transparent.
        if not colours[alpha > 0].any():
            return alpha
        colours = colours * (alpha[..., None] > 0)
    return colours.max(2) if is_thresholded else _codes(colours)


def _codes(colours: Values) -> Values:
    red, green, blue = np.moveaxis(colours, -1, 0)
    if (is_grey := (red == green) & (red == blue)).all():
        return np.asarray(red)
    wide = colours.astype(np.int64)
    return np.where(is_grey, wide[..., 0], _COLOURS + (wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]))


def _palette_of(picture: Image.Image) -> Values:
    listed = picture.getpalette() or []
    return _codes(np.array(listed + [0] * (768 - len(listed)), np.uint8).reshape(256, 3))


def _thin_values(values: Values, codes: Values) -> int:
    """Count the values that fill no square of 2 by 2 pixels, if those are many and most."""
    corner = values[1:, 1:]
    is_solid = (corner == values[:-1, 1:]) & (corner == values[1:, :-1]) & (corner == values[:-1, :-1])
    thin = len(codes) - len(distinct(corner[is_solid])[0])
    return thin if thin > max(_FEW_LEVELS, len(codes) / 2) else 0
