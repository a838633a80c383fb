"""What a kind of target is. A new kind gets a file beside this one, and a line in `kinds.py`."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor


class TargetKind(Protocol):
    def encode(self, cell: Sequence[str]) -> Any:
        """From the labels of a table's row to an item's `targets`."""

    def info(self) -> dict[str, Any]:
        """What the dataset tells the model, and by which `kind_of` knows the kind again."""

    def decode(self, scores: Any) -> dict[str, list[Any]]:
        """The columns that a prediction has beside the scores themselves."""

    def describe(self, targets: Any) -> dict[str, list[Any]]:
        """The columns that say what was right, in the terms of `decode`. Empty for targets of another shape."""

    def probabilities(self, scores: Tensor) -> dict[Any, Tensor]:
        """A column for each class, by its name. Empty where there are no classes."""

    def confusion(self, scores: Any, targets: Any) -> list[tuple[int, int]]:
        """(target, prediction) for each sample that has one class."""
