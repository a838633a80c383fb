"""Drawn samples on one sheet, for the loggers and `lockstep inspect`."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

_HEIGHT, _WIDTH, _GAP, _CAPTION = 320, 1280, 8, 16  # In pixels.


def fitted(picture: Image.Image) -> Image.Image:
    """Scale a task's picture to the size at which it is shown. Enlarged pixels stay sharp, as a mask's edges need."""
    scale = min(_HEIGHT / picture.height, _WIDTH / picture.width)
    size = max(1, round(scale * picture.width)), max(1, round(scale * picture.height))
    return picture.convert("RGB").resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def sheet_of(samples: Sequence[tuple[Any, Image.Image]]) -> Image.Image:
    """Lay out pictures in reading order, each above the id of its sample."""
    placed, left, top, bottom = [], _GAP, _GAP, 0
    for identity, picture in samples:
        picture = fitted(picture)
        if left > _GAP and left + picture.width > _WIDTH + 4 * _GAP:
            left, top = _GAP, bottom
        placed.append((identity, picture, left, top))
        left, bottom = left + picture.width + _GAP, max(bottom, top + picture.height + _CAPTION + _GAP)
    width = max(left + picture.width for _, picture, left, _ in placed) + _GAP
    sheet = Image.new("RGB", (width, bottom), "white")
    for identity, picture, left, top in placed:
        sheet.paste(picture, (left, top))
        caption = Image.new("RGB", (picture.width, _CAPTION), "white")  # It cuts off an id that is too long.
        ImageDraw.Draw(caption).text((0, 2), f"id {identity}", "black")
        sheet.paste(caption, (left, top + picture.height))
    return sheet
