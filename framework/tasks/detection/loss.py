"""A detector's own losses, divided over the whole update."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry


class DetectionLoss(nn.Module):
    """Passes on the sum that a detector gives as `class_loss` or `box_loss`, and counts what it is divided by.

    Args:
        part: Whether it is the loss of the classes or that of the boxes.
        divisors: For each part, how much an image and how much a box add to its divisor. The model fills it in. By
            default, the divisor is the number of boxes in the update.
    """

    learns_without_targets = True  # An update whose images hold no object still teaches that.

    def __init__(self, part: Literal["class", "box"], divisors: Mapping[str, Sequence[float]] | None = None) -> None:
        super().__init__()
        self._key = f"{part}_loss"
        self._per_image, self._per_box = (divisors or {}).get(part, (0, 1))

    def forward(self, output: Output, batch: Batch) -> Any:
        if not self.training and self._key not in output:
            return {}  # torchvision's detectors have a loss only in training.
        return entry(output, self._key, "output")

    def count(self, batch: Batch) -> Tensor:
        counts: Tensor = self._per_image + self._per_box * entry(batch, "num_boxes", "batch")
        return counts.sum()
