"""The UCI handwritten digits, which travel inside the package. See digits.NOTICE for their credit."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt

from framework.data.builder import DatasetBuilder
from framework.data.datasets.small_images import grey_processor, small_images
from framework.data.folds import Fold, FoldCount, FoldNumber, check_fold_arguments
from framework.data.in_memory import InMemory

# By the row number's last digit.
_SPLITS = {"test": (0, 5), "val": (1,), "train": (2, 3, 4, 6, 7, 8, 9)}


class Digits(DatasetBuilder):
    """Holds 1,797 handwritten digits of 8x8 pixels: 1,257 to train, 180 to validate and 360 to test.

    Args:
        shift: The most pixels by which a training image is moved at random.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
    """

    check_arguments = staticmethod(check_fold_arguments)

    def __init__(self, shift: NonNegativeInt = 0, folds: FoldCount = None, fold: FoldNumber = None) -> None:
        self._shift, self._fold = shift, Fold.of(folds, fold)

    def load(self, split: str) -> InMemory:
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.uint8)
        ids = np.flatnonzero(np.isin(np.arange(len(rows)) % 10, _SPLITS[split]))
        if self._fold and split != "test":
            pool = np.flatnonzero(~np.isin(np.arange(len(rows)) % 10, _SPLITS["test"]))
            pool = pool[np.argsort(rows[pool, 64], kind="stable")]  # Each digit is spread evenly over the folds.
            ids = np.sort(pool[self._fold.mask(len(pool)) == (split == "val")])
        chosen = torch.from_numpy(rows[ids])
        shift = self._shift if self.augments(split) else 0
        return small_images(
            chosen[:, :64].reshape(-1, 8, 8), chosen[:, 64], torch.from_numpy(ids), 16, shift, flip=False
        )

    def processors(self) -> dict[str, Any]:
        return {"image": grey_processor(8)}

    def info(self) -> dict[str, Any]:
        return {"num_classes": 10, "image_shape": [1, 8, 8]}
