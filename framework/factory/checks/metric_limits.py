"""Metrics of torchmetrics whose memory would outgrow a machine, refused before training."""

from collections.abc import Mapping
from typing import Any

from framework.config.instantiate import Component
from framework.errors import SettingError
from framework.factory.datasets import Data

_MOST_CLASSES_SQUARED = 10_000
_MOST_SCORES = 250_000_000  # Each takes 8 bytes, and joining them makes a copy.
_SQUARED = ("ConfusionMatrix", "JaccardIndex", "CohenKappa", "MatthewsCorrCoef")
_KEEPING_SCORES = ("AUROC", "AveragePrecision", "ROC", "PrecisionRecallCurve")


def refuse_outsized(metric: Component, injected: Mapping[str, Any], data: Data, task: str | None) -> None:
    for part in metric.with_nested():
        if not part.path.startswith("torchmetrics."):
            continue
        name = part.path.rpartition(".")[2]
        kind = part.argument("task") or name.lower()
        counted = "num_labels" if kind.startswith("multilabel") else "num_classes"
        classes = part.argument(counted) or injected.get(counted)
        if not kind.startswith("multi") or not isinstance(classes, int):
            continue
        if name.endswith(_SQUARED) and counted == "num_classes" and classes > _MOST_CLASSES_SQUARED:
            problem = f"counts each pair of {classes:,} classes, and the limit is {_MOST_CLASSES_SQUARED:,} classes."
            raise SettingError(part.key, f"{problem} Use accuracy or f1.")
        rows = max(
            (_rows(reader.dataset, task) for split, reader in data.readers.items() if split != "train"), default=0
        )
        if name.endswith(_KEEPING_SCORES) and part.argument("thresholds") is None and rows * classes > _MOST_SCORES:
            problem = (
                f"would keep {classes:,} scores for each of {rows:,} samples; the limit is {_MOST_SCORES:,} in all."
            )
            raise SettingError(part.key, f"{problem} Set {part.key}.thresholds=100, which counts them in bins.")


def _rows(dataset: Any, task: str | None) -> int:
    if task is not None:
        return int(dataset.sizes.get(task, 0))
    return len(dataset) if hasattr(dataset, "__len__") else 0
