"""Small image classifiers."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn


class MLP(nn.Module):
    """Classifies the flattened `image` with fully connected layers.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        image_shape: The channels, height and width of an image. The dataset fills it in.
        hidden: The size of each hidden layer.
        dropout: The share of units that dropout drops.
    """

    accepts_lora = graph_safe = True

    def __init__(
        self, num_classes: int, image_shape: Sequence[int], hidden: Sequence[PositiveInt] = (128,), dropout: float = 0.0
    ) -> None:
        super().__init__()
        sizes = [math.prod(image_shape), *hidden]
        self.features = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(sizes):
            self.features.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.classifier = nn.Linear(sizes[-1], num_classes)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"scores": self.classifier(self.features(batch["image"]))}


class ConvNet(nn.Module):
    """Classifies the `image` with stages of convolutions and pooling, and one hidden layer.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        image_shape: The channels, height and width of an image. The dataset fills it in.
        channels: The channels of each stage. A stage halves the image's sides.
        depth: The number of convolutions in a stage.
        hidden: The size of the hidden layer.
        dropout: The share of units that dropout drops.
        batch_norm: Whether BatchNorm follows each convolution.
    """

    accepts_lora = graph_safe = channels_last = True

    def __init__(
        self,
        num_classes: int,
        image_shape: Sequence[int],
        channels: Sequence[PositiveInt] = (32, 64),
        depth: PositiveInt = 1,
        hidden: PositiveInt = 128,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        inputs, height, width = image_shape
        self.features = nn.Sequential()
        for outputs in channels:
            for _ in range(depth):
                self.features.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=not batch_norm))
                self.features.extend([nn.BatchNorm2d(outputs), nn.ReLU()] if batch_norm else [nn.ReLU()])
                inputs = outputs
            self.features.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        if not height or not width:
            raise ValueError(
                f"{len(channels)} stages halve an image of {list(image_shape)} to nothing. Use fewer channels."
            )
        self.features.extend([nn.Flatten(), nn.Linear(inputs * height * width, hidden), nn.ReLU(), nn.Dropout(dropout)])
        self.classifier = nn.Linear(hidden, num_classes)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"scores": self.classifier(self.features(batch["image"]))}
