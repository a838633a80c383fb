"""A loss that the model computes itself."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from framework.errors import entry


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
