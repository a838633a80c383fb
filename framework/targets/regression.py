"""Targets that are real numbers, and how to tell them from classes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class RealValues:
    """The scores are the prediction. `names` are those of the targets' columns."""

    role = "numbers"

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)

    def encode(self, cell: Sequence[str]) -> Tensor:
        return torch.tensor([float(value) for value in cell])

    def info(self) -> dict[str, Any]:
        """A model makes a score for each target as it would for each class."""
        named = {"target_names": self.names, "num_targets": len(self.names), "num_classes": len(self.names)}
        return {"real_targets": True} | (named if self.names else {})


def are_one_hot(batches: Iterable[Tensor]) -> bool:
    return all(_are_distributions(targets) and bool(((targets == 0) | (targets == 1)).all()) for targets in batches)


def are_distributions(batches: Iterable[Tensor]) -> bool:
    return all(map(_are_distributions, batches))


def _are_distributions(targets: Tensor) -> bool:
    """Over the last dimension or, as torch's losses take them, over the second."""
    if targets.dim() < 2 or bool((targets < 0).any()):
        return False
    sums = (targets.double().sum(dim) for dim in {1, -1} if targets.shape[dim] > 1)
    return any(bool(((total - 1).abs() < 1e-2).all()) for total in sums)
