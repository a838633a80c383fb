"""Losses over pixels. A model's scores may be coarser than the masks, and are then enlarged."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry
from framework.losses.classification import CrossEntropy, Proportion
from framework.tasks.segmentation.data.legend import IGNORED
from framework.tasks.segmentation.tiling import at_shape


class PixelCrossEntropy(CrossEntropy):
    """Computes the cross-entropy of each pixel, as a mean over the update's pixels that are not ignored.

    Args:
        label_smoothing: The share of each target that is spread evenly over the classes.
        class_weights: A weight for each class, or `balanced` to weigh each by the inverse of its frequency.
        class_counts: The number of training pixels of each class. The dataset fills it in.
    """

    graph_safe = True

    def __init__(
        self,
        label_smoothing: Proportion = 0.0,
        class_weights: Sequence[float] | Literal["balanced"] | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__("scores", "targets", label_smoothing, class_weights, IGNORED, 1, class_counts)

    def forward(self, output: Output, batch: Batch) -> Tensor:
        return super().forward({"scores": _enlarged_scores(output, batch)}, batch)


class Dice(nn.Module):
    """Computes one minus the soft Dice coefficient of each class in each crop or tile that holds that class.

    The loss is the mean over all such pairs in the update. Dice over a whole batch would change with the way in which
    the batch is divided.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        smoothing: The number of pixels that is added above and below the fraction.
    """

    graph_safe, target_key = True, "targets"

    def __init__(self, num_classes: int, smoothing: NonNegativeFloat = 1.0) -> None:
        super().__init__()
        self.num_classes, self.smoothing = num_classes, smoothing

    def forward(self, output: Output, batch: Batch) -> Tensor:
        is_true = self._one_hot(batch)
        predicted = _enlarged_scores(output, batch).float().softmax(1) * (batch["targets"] != IGNORED)[:, None]
        shared, true = (predicted * is_true).sum((2, 3)), is_true.sum((2, 3))
        dice = (2 * shared + self.smoothing) / (predicted.sum((2, 3)) + true.clamp(min=1) + self.smoothing)
        return ((1 - dice) * (true > 0)).sum()

    def count(self, batch: Batch) -> Tensor:
        return self._one_hot(batch).flatten(2).any(2).sum()

    def _one_hot(self, batch: Batch) -> Tensor:
        targets: Tensor = entry(batch, "targets", "batch")
        return (
            targets[:, None]
            == torch.arange(self.num_classes, device=targets.device, dtype=targets.dtype)[:, None, None]
        )


def _enlarged_scores(output: Output, batch: Batch) -> Tensor:
    return at_shape(entry(output, "scores", "output"), entry(batch, "targets", "batch").shape[1:])
