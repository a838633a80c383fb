"""Means over classes, where a split lacks some. torchmetrics would score those 0, and a perfect model less than 1."""

import warnings
from typing import Any

import torch
from torch import Tensor

_AFFECTED = {
    *("MulticlassAUROC", "MulticlassAveragePrecision", "MultilabelAUROC", "MultilabelAveragePrecision"),
    *("MultilabelF1Score", "MultilabelFBetaScore", "MultilabelPrecision", "MultilabelRecall"),
}


def is_affected(metric: Any) -> bool:
    return type(metric).__name__ in _AFFECTED and metric.average == "macro"


def classes_in(targets: Tensor, scores: Tensor) -> set[int]:
    if targets.shape == scores.shape:  # Several labels a sample.
        return set((targets == 1).nonzero()[:, 1].tolist())
    return {number for number in targets.unique().tolist() if 0 <= number < scores.shape[1]}


def mean_over(present: set[int], metric: Any) -> Tensor:
    metric.average = "none"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No positive samples")
            by_class = metric.compute()
    finally:
        metric.average = "macro"
    return torch.as_tensor(by_class)[sorted(present)].mean()
