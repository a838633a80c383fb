"""Shipped losses. A loss gives a sum, and `count` its divisor, so that the framework can divide over a whole update."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import entry


class CrossEntropy(nn.Module):
    """For class numbers or class probabilities. It counts each target that is not ignored, by its class's weight."""

    graph_safe = True
    class_weights: Tensor | None

    def __init__(
        self,
        output_key: str = "scores",
        target_key: str = "targets",
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        ignore_index: int = -100,
        class_dim: int = -1,
    ) -> None:
        super().__init__()
        self.output_key, self.target_key = output_key, target_key
        self.label_smoothing, self.ignore_index, self.class_dim = label_smoothing, ignore_index, class_dim
        weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        scores = self._rows(entry(output, self.output_key, "output"))
        targets = entry(batch, self.target_key, "batch")
        return nn.functional.cross_entropy(
            scores,
            self._rows(targets) if targets.is_floating_point() else targets.flatten().long(),
            weight=self.class_weights,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="sum",
        )

    def count(self, batch: Mapping[str, Any]) -> Tensor | int:
        targets: Tensor = entry(batch, self.target_key, "batch")
        if targets.is_floating_point():
            return targets.numel() // targets.shape[self.class_dim]
        scored = targets.long() != self.ignore_index
        if self.class_weights is None:
            return scored.sum()
        return (self.class_weights[targets.long() * scored] * scored).sum()

    def _rows(self, values: Tensor) -> Tensor:
        if values.dim() == 2 and self.class_dim in (1, -1):
            return values  # Even a view is a node of the backward pass.
        return values.movedim(self.class_dim, -1).flatten(end_dim=-2)


class ModelLoss(nn.Module):
    """Passes on a sum that the model computed, or a dict of named sums, whose names may vary from batch to batch.

    The divisor is the number of samples, or the sum of `batch[count_key]`.
    """

    graph_safe = True

    def __init__(self, output_key: str = "loss", count_key: str | None = None) -> None:
        super().__init__()
        self.output_key, self.count_key = output_key, count_key

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Any:
        return entry(output, self.output_key, "output")

    def count(self, batch: Mapping[str, Any]) -> Tensor | None:
        return None if self.count_key is None else entry(batch, self.count_key, "batch").sum()
