"""Intersection over union, from counts of pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from framework.tasks.segmentation.data.legend import IGNORED, Legend
from framework.tasks.segmentation.data.mask_files import Values


class IoU:
    """Computes each class's intersection over union, from all pixels of a split at each image's own size.

    A class that is neither in the masks nor in the predictions has no value, and is left out of the mean.

    Args:
        legend: The classes and their values in a mask. The dataset fills it in.
        per_class: Whether to give a value for each class, in place of their mean.
    """

    output_key, target_key, higher_is_better = "mask", "true_mask", True

    def __init__(self, legend: dict[str, Any], per_class: bool = False) -> None:
        self._legend, self._per_class = Legend(**legend), per_class
        self.reset()

    def reset(self) -> None:
        self._counts = np.zeros((2, len(self._legend.classes)), np.int64)

    def update(self, masks: Sequence[Image.Image], true_masks: Sequence[Image.Image]) -> None:
        for mask, true_mask in zip(masks, true_masks, strict=True):
            self._counts += overlaps(self._legend, mask, true_mask)

    def state(self) -> Values:
        return self._counts

    def merge(self, state: Values) -> None:
        self._counts += state

    def compute(self) -> float | dict[str, float]:
        by_class = ious(self._legend, self._counts)
        return by_class if self._per_class else sum(by_class.values()) / max(len(by_class), 1)


def overlaps(legend: Legend, mask: Image.Image, true_mask: Image.Image) -> Values:
    """Count the pixels in each class's intersection and in its union."""
    predicted, true = legend.numbers_in(mask), legend.numbers_in(true_mask)
    predicted, true = predicted[true != IGNORED], true[true != IGNORED]
    shared, claimed, present = (
        np.bincount(own, minlength=len(legend.classes)) for own in (true[predicted == true], predicted, true)
    )
    return np.stack([shared, claimed + present - shared])


def ious(legend: Legend, counts: Values) -> dict[str, float]:
    pairs = zip(legend.classes, *counts.tolist(), strict=True)
    return {name: shared / union for name, shared, union in pairs if union}
