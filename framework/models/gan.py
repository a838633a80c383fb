"""A small generative adversarial network."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch


class GAN(nn.Module):
    """Holds a fully connected `generator` and `discriminator`, for small images with values from 0 to 1.

    Args:
        image_shape: The channels, height and width of an image. The dataset fills it in.
        latent_size: The size of the noise vector.
        hidden: The size of each hidden layer, in both networks.
    """

    accepts_lora = graph_safe = True

    def __init__(
        self, image_shape: Sequence[int], latent_size: PositiveInt = 32, hidden: Sequence[PositiveInt] = (128, 128)
    ) -> None:
        super().__init__()
        pixels, self.latent_size = math.prod(image_shape), latent_size
        self.generator = nn.Sequential(
            *_layers([latent_size, *hidden, pixels]), nn.Sigmoid(), nn.Unflatten(1, tuple(image_shape))
        )
        self.discriminator = nn.Sequential(nn.Flatten(), *_layers([pixels, *hidden, 1]))

    def sample(self, count: int) -> Tensor:
        samples: Tensor = self.generator(torch.randn(count, self.latent_size, device=next(self.parameters()).device))
        return samples

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Score how real each `image` looks, as a logit."""
        return {"real_scores": self.discriminator(batch["image"])}


def _layers(sizes: list[int]) -> Sequence[nn.Module]:
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.LeakyReLU(0.2))][:-1]
