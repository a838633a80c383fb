"""Drawing a mask from the polygons and run lengths of a COCO file."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from framework.data.processors.orientation import Frame
from framework.tasks.segmentation.data.legend import BACKGROUND
from framework.tasks.segmentation.data.mask_files import Contents
from framework.utils.imports import optional

Runs = list[tuple[int, int]]  # Where an object's pixels start and stop, counted down one column after another.


def draw_mask(annotations: Sequence[Mapping[str, Any]], frame: Frame) -> tuple[bytes, Contents]:
    """Return a PNG file and its contents. Where objects overlap, the smaller one lies on top."""
    width, height = frame.size
    names = list(dict.fromkeys([BACKGROUND, *(own["label"] for own in annotations)]))
    objects = []
    for own in annotations:
        try:
            objects.append((_runs_of(own.get("segmentation"), width, height), names.index(own["label"])))
        except (ValueError, TypeError, LookupError) as error:
            reason = error if type(error) is ValueError else "its segmentation is neither polygons nor run lengths"
            raise ValueError(f"annotation {own.get('id')}: {reason}") from None
    columns = np.zeros(width * height, np.uint8 if len(names) <= 256 else np.uint16)
    for runs, number in sorted(objects, key=lambda own: sum(start - stop for start, stop in own[0])):
        for start, stop in runs:
            columns[start:stop] = number
    Image.fromarray(columns.reshape(width, height).T).save(file := io.BytesIO(), "PNG")
    pixels = np.bincount(columns, minlength=len(names)).tolist()
    size = list(frame.upright_size)
    return file.getvalue(), {"size": size, "turn": frame.turn, "values": names, "pixels": pixels, "is_drawn": True}


def _runs_of(outline: Any, width: int, height: int) -> Runs:
    if not outline:
        raise ValueError("it has no segmentation. For boxes alone, use task=detection")
    if isinstance(outline, Mapping):
        if list(outline["size"]) != [height, width]:
            raise ValueError(f"its run lengths have the size {outline['size']!s:.40}, not {[height, width]}")
        return _runs(outline["counts"], width * height)
    runs = []
    for polygon in outline if isinstance(outline[0], list) else [outline]:
        if (points := np.array(polygon, float)).size % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        if points.size < 6:  # Tracing leaves points and lines, which enclose nothing.
            continue
        if not (np.abs(points.reshape(-1, 2) / (width, height) - 0.5) <= 1.5).all():
            raise ValueError("a polygon reaches far outside the image")
        if points.max() <= 1 and (points % 1).any():
            raise ValueError("a polygon is given in shares of the image, and COCO's are in pixels")
        (encoded,) = optional("pycocotools.mask").frPyObjects([points.ravel().tolist()], height, width)
        runs += _runs(encoded["counts"].decode(), width * height)
    return runs


def _runs(counts: str | Sequence[int], pixels: int) -> Runs:
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, float)
    if lengths.sum() != pixels or lengths.min() < 0:
        raise ValueError(f"its run lengths cover {lengths.sum():,.0f} pixels, and the image has {pixels:,}")
    ends = lengths.cumsum().astype(np.int64).tolist()
    return list(zip(ends[::2], ends[1::2], strict=False))


def _unpacked(text: str) -> list[int]:
    """Read COCO's packed lengths. pycocotools would not tell if they cover too few pixels, and leave the rest unset."""
    lengths: list[int] = []
    value = shift = 0
    for byte in text.encode():
        bits = byte - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 35:
            raise ValueError("its run lengths are damaged")
        if not bits & 32:  # The number ends here. It has a sign, and from the fourth on it is a difference.
            value -= (1 << shift) if bits & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths
