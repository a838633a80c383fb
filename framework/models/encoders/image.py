"""Image encoders that need no library of models."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.encoders.base import Encoded, Encoder, masked_mean, read


def from_map(maps: Tensor, grid: int | None, pooled: Tensor | None = None) -> Encoded:
    """The cells of a (samples, size, height, width) map as tokens: all of them, or averaged down to `grid` a side."""
    pooled = maps.mean((2, 3)) if pooled is None else pooled
    if grid:
        # As matrix products, since adaptive pooling has no deterministic backward pass on a GPU.
        rows, columns = (
            nn.functional.adaptive_avg_pool1d(torch.eye(side, device=maps.device), grid).to(maps.dtype)
            for side in maps.shape[2:]
        )
        maps = rows.T @ maps @ columns
    return from_tokens(maps.flatten(2).transpose(1, 2), pooled)


def from_tokens(tokens: Tensor, pooled: Tensor) -> Encoded:
    return Encoded(tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool), pooled)


class ConvEncoder(Encoder):
    """Encodes an image with a small convolutional network, which is trained from scratch and uses GroupNorm.

    Args:
        image_shape: The channels, height and width of an image. The dataset fills it in.
        channels: The channels of each stage. A stage halves the image's sides.
        depth: The number of convolutions in a stage.
        grid: If set, the tokens are averaged down to a square with this many on a side.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_shape: Sequence[int],
        channels: Sequence[PositiveInt] = (32, 64, 128),
        depth: PositiveInt = 1,
        grid: PositiveInt | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.layers, self._grid, self.size = nn.Sequential(), grid, image_shape[0]
        for outputs in channels:
            for layer in range(depth):
                convolution = nn.Conv2d(self.size, outputs, 3, stride=1 if layer else 2, padding=1)
                self.layers.extend([convolution, nn.GroupNorm(1, outputs), nn.ReLU()])
                self.size = outputs
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"image": {"size": 64}}

    def forward(self, batch: Batch) -> Encoded:
        maps = self.layers(read(batch, "image"))
        return from_map(maps, self._grid, maps.amax((2, 3)))  # A mean would drown a small object in its background.


class RegionEncoder(Encoder):
    """Projects precomputed region features, and adds where each region lies.

    Args:
        feature_size: The size of a region's features. The dataset fills it in.
        size: The size of the projected vectors.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(self, feature_size: int, size: PositiveInt = 1024, frozen: bool = False) -> None:
        super().__init__()
        self.size = size
        self.features, self.boxes = nn.Linear(feature_size, size), nn.Linear(4, size, bias=False)
        self.norm = nn.LayerNorm(size)
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"features": {}}

    def forward(self, batch: Batch) -> Encoded:
        tokens = self.norm(self.features(read(batch, "features")) + self.boxes(read(batch, "boxes"))).relu()
        mask = read(batch, "region_mask")
        return Encoded(tokens, mask, masked_mean(tokens, mask))
