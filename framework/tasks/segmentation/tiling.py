"""From an image of any size to the tiles that a model takes, and from their scores back to one mask.

Tiles overlap by at least a quarter. Each pixel belongs to the tile in which it lies furthest from an edge, so the model
has seen its surroundings, and a loss counts it once.
"""

import math
from itertools import pairwise, product
from typing import Literal, NamedTuple

import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor, nn

Shape = tuple[int, int]  # A height and a width.

_MOST_ASPECT = 64  # A thinner strip is squeezed, or resizing its shorter side could make it huge.
_WHOLE_SIDES = 4  # A model that takes whole images takes this many times its size at once.
_SCORES_AT_ONCE = 2**24


class Span(NamedTuple):
    """One side of a tile."""

    seen: slice  # The part of the image that the model gets.
    kept: slice  # The part of the image that this tile decides.
    inner: slice  # The same part, counted from the tile's edge.


class Tiling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    size: tuple[PositiveInt, PositiveInt]  # The height and width of a training crop.
    resize: tuple[PositiveInt] | tuple[PositiveInt, PositiveInt] | None = None  # The shorter side, or both sides.
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bilinear"
    whole: bool = False  # Whether the model's own library gives it whole images, with no padding.
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    bgr: bool = False

    @property
    def largest_tile(self) -> Shape:
        return (_WHOLE_SIDES * self.size[0], _WHOLE_SIDES * self.size[1]) if self.whole else self.size

    def scaled_shape(self, shape: Shape) -> Shape:
        if self.resize is None:
            return shape
        if len(self.resize) == 2:
            return self.resize
        height, width = (self.resize[0] * min(side, _MOST_ASPECT * min(shape)) // min(shape) for side in shape)
        return height, width

    def scaled(self, image: Image.Image) -> Image.Image:
        height, width = self.scaled_shape((image.height, image.width))
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def normalised(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(own).view(3, 1, 1) for own in (self.mean, self.std))
        values = (pixels / 255 - mean) / std
        return values.flip(0) if self.bgr else values

    def tiles(self, shape: Shape) -> list[tuple[Span, Span]]:
        """Return the rows and the columns of each tile of a scaled image."""
        return list(product(_spans(shape[0], self.largest_tile[0]), _spans(shape[1], self.largest_tile[1])))

    def best_classes(self, scores: Tensor, padded: Shape, scaled: Shape, shape: Shape) -> Tensor:
        """Join the scores of one image's tiles, bring them to its own `shape`, and return each pixel's best class.

        The model's input had the shape `padded`. A few classes are enlarged at a time, since all may not fit.
        """
        best, numbers = torch.full(shape, -math.inf), torch.zeros(shape, dtype=torch.int16)
        at_once = max(1, _SCORES_AT_ONCE // max(math.prod(shape), math.prod(scaled)))
        for first in range(0, scores.shape[1], at_once):
            joined = self._joined(scores[:, first : first + at_once], padded, scaled)
            own_best, own_numbers = at_shape(joined, shape)[0].max(0)
            numbers = torch.where(own_best > best, own_numbers.short() + first, numbers)
            best = torch.maximum(best, own_best)
        return numbers

    def _joined(self, scores: Tensor, padded: Shape, scaled: Shape) -> Tensor:
        if len(scores) == 1 and padded == scaled:  # Coarse scores are enlarged once, as transformers does it.
            return scores.float()
        joined = torch.empty(1, scores.shape[1], *scaled)
        for own, (rows, columns) in zip(scores.split(1), self.tiles(scaled), strict=True):
            joined[..., rows.kept, columns.kept] = at_shape(own.float(), padded)[..., rows.inner, columns.inner]
        return joined


def at_shape(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == shape else nn.functional.interpolate(maps, tuple(shape), mode="bilinear")


def _spans(length: int, side: int) -> list[Span]:
    gaps = math.ceil(max(0, length - side) / (side - side // 4))
    starts = [number * (length - side) // max(gaps, 1) for number in range(gaps + 1)]
    cuts = [0, *((start + side + following) // 2 for start, following in pairwise(starts)), length]
    return [
        Span(slice(start, min(start + side, length)), slice(first, last), slice(first - start, last - start))
        for start, (first, last) in zip(starts, pairwise(cuts), strict=True)
    ]
