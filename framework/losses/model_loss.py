"""A loss that the model computes itself."""

from typing import Any, Literal

from torch import Tensor

from framework.contracts import Batch, Output
from framework.errors import entry
from framework.losses.reduction import ReducedLoss


class ModelLoss(ReducedLoss):
    """Passes on a loss that the model computed, or a dict of named ones, whose names may vary from batch to batch.

    Args:
        output_key: The entry of the model's output that holds the loss.
        count_key: The entry of the batch whose sum counts what the loss is taken over, such as tokens. By default,
            samples are counted.
        reduction: Whether the model gives a sum or a mean.
    """

    graph_safe = True

    def __init__(
        self, output_key: str = "loss", count_key: str | None = None, reduction: Literal["sum", "mean"] = "sum"
    ) -> None:
        super().__init__()
        self.output_key, self.count_key, self.gives_mean = output_key, count_key, reduction == "mean"

    def forward(self, output: Output, batch: Batch) -> Any:
        if not self.training and self.output_key not in output:
            return {}  # A detector gives its loss only in training.
        return entry(output, self.output_key, "output")

    def count(self, batch: Batch) -> Tensor | None:
        return None if self.count_key is None else entry(batch, self.count_key, "batch").sum()
