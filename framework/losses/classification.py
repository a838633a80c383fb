"""Losses for one class a sample, for several, and for soft targets."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from framework.errors import SettingError, entry
from framework.targets.class_axis import ClassAxis

Proportion = Annotated[float, Field(ge=0, le=1)]


class CrossEntropy(nn.Module):
    """Computes the cross-entropy with class numbers or class probabilities, as a mean over the update's scored targets.

    Args:
        output_key: The entry of the model's output that holds the scores.
        target_key: The entry of the batch that holds the targets.
        label_smoothing: The share of each target that is spread evenly over the classes.
        class_weights: A weight for each class, or `balanced` to weigh each by the inverse of its frequency.
        ignore_index: The target that is not scored, such as that of padding.
        class_dim: The axis of the scores that holds the classes. By default, the shapes of the scores and targets tell.
        class_counts: The number of training samples of each class. The dataset fills it in.
        multi_label: Whether a sample may have several labels, which is refused here. The dataset fills it in.
    """

    graph_safe = True
    class_weights: Tensor | None

    def __init__(
        self,
        output_key: str = "scores",
        target_key: str = "targets",
        label_smoothing: Proportion = 0.0,
        class_weights: Sequence[float] | Literal["balanced"] | None = None,
        ignore_index: int = -100,
        class_dim: int | None = None,
        class_counts: Sequence[int] | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__()
        if multi_label:
            raise ValueError("the dataset has several labels a sample. Add objective=multi_label, or another loss.")
        self.output_key, self.target_key = output_key, target_key
        self.label_smoothing, self.ignore_index, self.class_dim = label_smoothing, ignore_index, class_dim
        self._axis = ClassAxis(class_dim)
        weights = _balanced(class_counts) if isinstance(class_weights, str) else class_weights
        self.register_buffer("class_weights", _tensor(weights), persistent=False)

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        scores, targets = entry(output, self.output_key, "output"), entry(batch, self.target_key, "batch")
        axis = self._class_axis(scores, targets)
        return nn.functional.cross_entropy(
            _rows(scores, axis),
            _rows(targets, axis) if targets.is_floating_point() else targets.flatten().long(),
            weight=self.class_weights,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="sum",
        )

    def count(self, batch: Mapping[str, Any]) -> Tensor | int:
        targets: Tensor = entry(batch, self.target_key, "batch")
        if targets.is_floating_point():
            return targets.numel() // targets.shape[self._class_axis(targets, targets)]
        weights = self.class_weights
        if weights is None and targets.is_cpu and targets.dtype == torch.int64:  # NumPy is quicker with so few.
            return int(np.count_nonzero(targets.numpy() != self.ignore_index))
        scored = targets.long() != self.ignore_index
        if weights is None:
            return scored.sum()
        return (weights[targets.long() * scored] * scored).sum()

    def _class_axis(self, scores: Tensor, targets: Tensor) -> int:
        try:
            return self._axis.find(scores.shape, targets.shape)
        except ValueError as error:
            raise SettingError("losses", f"CrossEntropy's {error}") from None


class BinaryCrossEntropy(nn.Module):
    """Puts a sigmoid on each class's score, for several labels a sample or for soft targets from 0 to 1.

    A sample's loss is the sum over its classes.

    Args:
        output_key: The entry of the model's output that holds the scores.
        target_key: The entry of the batch that holds the targets.
        label_smoothing: How far each target is moved towards one half.
        class_weights: A weight for the positive targets of each class.
    """

    graph_safe = True
    class_weights: Tensor | None

    def __init__(
        self,
        output_key: str = "scores",
        target_key: str = "targets",
        label_smoothing: Proportion = 0.0,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.output_key, self.target_key, self.label_smoothing = output_key, target_key, label_smoothing
        self.register_buffer("class_weights", _tensor(class_weights), persistent=False)

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        scores, targets = entry(output, self.output_key, "output"), entry(batch, self.target_key, "batch")
        if targets.numel() != scores.numel():  # Class numbers.
            targets = targets[..., None] == torch.arange(scores.shape[-1], device=scores.device)
        smoothed = targets.reshape(scores.shape).float() * (1 - self.label_smoothing) + self.label_smoothing / 2
        return nn.functional.binary_cross_entropy_with_logits(
            scores.float(), smoothed, pos_weight=self.class_weights, reduction="sum"
        )


def _rows(values: Tensor, axis: int) -> Tensor:
    if values.dim() == 2 and axis in (1, -1):
        return values  # Even a view is a node of the backward pass.
    return values.movedim(axis, -1).flatten(end_dim=-2)


def _tensor(weights: Sequence[float] | None) -> Tensor | None:
    return None if weights is None else torch.tensor(weights, dtype=torch.float32)


def _balanced(counts: Sequence[int] | None) -> list[float]:
    """Each class then weighs as much in all as any other."""
    if not counts:
        raise ValueError("class_weights=balanced needs `class_counts` from the dataset's info(). List the weights.")
    return [sum(counts) / len(counts) / max(1, count) for count in counts]
