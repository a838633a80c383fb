"""How well predicted numbers follow the true ones, whatever their scale."""

from typing import Any

import numpy as np
from torch import Tensor


class Pearson:
    """Gives Pearson's correlation between one predicted and one true number a sample. It is 0 if either is constant."""

    higher_is_better = True

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._parts: list[Any] = []

    def update(self, scores: Tensor, targets: Tensor) -> None:
        if not scores.numel() == targets.numel() == len(targets):
            shapes = f"{list(scores.shape)} and {list(targets.shape)}"
            raise ValueError(f"a correlation needs one score and one target for each sample, not shapes {shapes}.")
        self._parts.append(np.stack([side.double().flatten().numpy() for side in (scores, targets)]))

    def compute(self) -> float:
        sides = np.concatenate(self._parts, 1)
        if not np.isfinite(sides).all():
            return float("nan")
        if not np.ptp(sides, axis=1).all():
            return 0.0
        return float(np.corrcoef(*map(self._compared, sides))[0, 1])

    def _compared(self, values: Any) -> Any:
        return values


class Spearman(Pearson):
    """Gives Spearman's correlation, which is Pearson's between ranks. Equal numbers share the mean of their ranks."""

    def _compared(self, values: Any) -> Any:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[places]
