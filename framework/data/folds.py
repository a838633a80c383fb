"""Cross-validation, for the datasets that hold out their own splits."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from framework.errors import SettingError

FoldCount = Annotated[int, Field(ge=2)] | None
FoldNumber = Annotated[int, Field(ge=0)] | None
# What decides whether a sample is held out. By "id", that is its id, name or position, and copies may be parted.
SplitBy = Literal["content", "id"]


@dataclass(frozen=True)
class Fold:
    """A fold makes `val` of one part in `count` of the training and validation data. The test split stays as it is."""

    count: int
    number: int

    @classmethod
    def of(cls, folds: int | None, fold: int | None) -> "Fold | None":
        if folds is None and fold is None:
            return None
        if folds is None:
            raise ValueError("fold is set, and folds is not. Say how many there are, as in dataset.folds=5.")
        if fold is None or fold >= folds:
            raise ValueError(
                f"set dataset.fold to a number from 0 to {folds - 1} or, in a sweep, to 'range({folds})' for all."
            )
        return cls(folds, fold)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Return which of `size` shuffled samples, or groups of them, are in `val`."""
        if size < self.count:
            raise SettingError(
                "dataset.folds", f"is {self.count}, and there are only {size} samples or groups to divide."
            )
        mask: NDArray[np.bool_] = np.arange(size) % self.count == self.number
        return mask

    def stretch(self, size: int) -> NDArray[np.bool_]:
        """Choose as many as `mask` does, side by side, so that one more sample moves few others to another fold."""
        before = sum(len(range(number, size, self.count)) for number in range(self.number))
        places = np.arange(size)
        mask: NDArray[np.bool_] = (before <= places) & (places < before + self.mask(size).sum())
        return mask


def refuse_given_val(fold: Fold | None, has_val: bool) -> None:
    if fold and has_val:
        raise SettingError(
            "dataset.folds", "cuts val from the training data, and this dataset has a val split of its own. Keep one."
        )


def check_fold_arguments(folds: int | None = None, fold: int | None = None, val: object = None) -> None:
    """A dataset's `check_arguments`, so that a sweep finds the mistake before it starts a trial."""
    refuse_given_val(Fold.of(folds, fold), val is not None)
