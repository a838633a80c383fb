"""Turning boxes and masks with a photograph that EXIF rotates.

Lockstep reads every photograph upright. Some labelling tools showed it so too, and others showed the pixels as they
are stored. An annotation file does not say which, but the size that it states may tell.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image
from PIL.Image import Transpose

from framework.data.processors.image_io import UNREADABLE, open_image, orientation_of, reason_of

AnnotatedOn = Literal["auto", "upright", "stored"]

_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# Each turn is made of these steps, in this order.
_MIRRORS_X = {Transpose.FLIP_LEFT_RIGHT, Transpose.ROTATE_180, Transpose.TRANSVERSE, Transpose.ROTATE_90}
_MIRRORS_Y = {Transpose.FLIP_TOP_BOTTOM, Transpose.ROTATE_180, Transpose.TRANSVERSE, Transpose.ROTATE_270}
_SWAPS_AXES = {Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90}


class Frame(NamedTuple):
    """The width and height in which an image's annotations are measured, and the turn that makes them upright."""

    size: tuple[int, int]
    turn: Transpose | None = None

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.size[1], self.size[0]) if self.turn in _SWAPS_AXES else self.size

    def turn_mask(self, mask: Image.Image) -> Image.Image:
        return mask if self.turn is None else mask.transpose(self.turn)

    def turn_box(self, box: Sequence[float]) -> list[float]:
        """Turn a box that is given as its left, top, right and bottom edges."""
        (left, top, right, bottom), (width, height) = box, self.size
        if self.turn in _MIRRORS_X:
            left, right = width - right, width - left
        if self.turn in _MIRRORS_Y:
            top, bottom = height - bottom, height - top
        return [top, left, bottom, right] if self.turn in _SWAPS_AXES else [left, top, right, bottom]


def frame_of(image: Path | bytes, stated: tuple[int, int] | None, annotated_on: AnnotatedOn = "auto") -> Frame:
    """Find the frame of annotations from the size that they state. This raises ValueError if it is unclear."""
    try:
        with open_image(image) as file:
            # Pillow decodes a whole PNG to look for EXIF behind its pixels, where no camera puts it.
            may_turn = file.format != "PNG" or "exif" in file.info
            stored = Frame(file.size, _TURNS.get(orientation_of(file)) if may_turn else None)
            if file.format == "TIFF":  # Pillow gives a TIFF's size as it is once turned.
                stored = stored._replace(size=stored.upright_size)
    except UNREADABLE as error:
        raise ValueError(f"its image cannot be read: {reason_of(error, image)}") from None
    frames = {"stored": stored, "upright": Frame(stored.upright_size)}
    fitting = {own for name, own in frames.items() if annotated_on in ("auto", name) and stated in (None, own.size)}
    if len(fitting) == 1:
        return fitting.pop()
    if fitting:
        raise ValueError(
            "EXIF turns its image, and its annotations may or may not turn too. Set dataset.annotated_on=upright "
            "if the labelling tool showed photographs upright, or dataset.annotated_on=stored if it ignored EXIF"
        )
    assert stated
    width, height = frames.get(annotated_on, frames["upright"]).size
    raise ValueError(f"it is annotated as {stated[0]} x {stated[1]} pixels, but its image has {width} x {height}")
