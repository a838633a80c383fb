"""A U-Net around an image encoder, or on its own.

Its layers use GroupNorm, which treats each sample alone, so that the size of a micro-batch changes no result.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class UNet(nn.Module):
    """The `encoder` gives a list of feature maps. Plain convolutions supply the levels that are finer than those."""

    def __init__(
        self, encoder: nn.Module | None, image_shape: Sequence[int], num_classes: int, channels: Sequence[int]
    ) -> None:
        super().__init__()
        self.encoder = encoder
        # At level n, a map is 2^n times smaller than the image. The encoder's last map at each level is taken.
        found = {} if encoder is None else _maps_by_level(encoder, image_shape)
        self._taken = [place for place, _ in found.values()]
        own_levels = min(found, default=len(channels))
        widths = [channels[min(level, len(channels) - 1)] for level in (*range(own_levels), *found)]
        self.down = nn.ModuleList(
            _block([image_shape[0], *widths][level], widths[level], 2 if level else 1) for level in range(own_levels)
        )
        self.across = nn.ModuleList(
            _convolution(inputs, outputs, 1)
            for (_, inputs), outputs in zip(found.values(), widths[own_levels:], strict=True)
        )
        self.up = nn.ModuleList(
            _block(widths[place] + widths[place + 1], widths[place]) for place in reversed(range(len(widths) - 1))
        )
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        maps: list[Tensor] = []
        for block in self.down:
            maps.append(block(maps[-1] if maps else image))
        if self.encoder is not None:
            encoded = self.encoder(image)
            maps += [layer(encoded[place]) for layer, place in zip(self.across, self._taken, strict=True)]
        coarse = maps.pop()
        for block, fine in zip(self.up, reversed(maps), strict=True):
            coarse = block(torch.cat([nn.functional.interpolate(coarse, fine.shape[2:]), fine], 1))
        scores: Tensor = self.head(coarse)
        return scores


@torch.no_grad()
def _maps_by_level(encoder: nn.Module, image_shape: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return the place of a map among the encoder's, and its channels."""
    try:
        maps = encoder.eval()(torch.zeros(1, *image_shape))
    except (RuntimeError, AssertionError) as error:
        size = " x ".join(map(str, image_shape[1:]))
        raise ValueError(f"its encoder cannot take {size} pixels: {error!s:.200}\nSet dataset.size.") from None
    encoder.train()
    levels = (max(0, round(math.log2(image_shape[1] / own.shape[2]))) for own in maps)
    return dict(sorted({level: (place, maps[place].shape[1]) for place, level in enumerate(levels)}.items()))


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    groups = math.gcd(outputs, max(1, min(8, outputs // 4)))
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    return nn.Sequential(convolution, nn.GroupNorm(groups, outputs), nn.ReLU(inplace=True))
