"""F1, precision, recall and the rest of torchmetrics' StatScores, as counts that ranks can send."""

import copy
from typing import Any

import torch
from torch import Tensor

_COUNTS = ("tp", "fp", "tn", "fn")


def is_made_of_counts(metric: Any) -> bool:
    owner = next((kind for kind in type(metric).__mro__ if "update" in vars(kind)), object)
    return owner.__module__ == "torchmetrics.classification.stat_scores" and metric.multidim_average == "global"


class Counts:
    def __init__(self, metric: Any) -> None:
        self._metric, self._scratch = metric, copy.deepcopy(metric)
        # For these, the library first makes a confusion matrix: 5 GB with 25,000 classes.
        is_multiclass = getattr(metric, "num_classes", None) and metric.top_k == 1
        self.needs_only_classes = bool(is_multiclass and metric.average != "micro")

    def state(self, scores: Tensor, targets: Tensor) -> Any:
        if self.needs_only_classes and (pairs := self._pairs(scores, targets)):
            return pairs
        self._scratch.reset()
        self._scratch.update(scores, targets)  # It also says what is wrong with any that `_pairs` refused.
        return {name: getattr(self._scratch, name).clone() for name in _COUNTS}

    def merge(self, state: Any) -> None:
        for name, counts in (state if isinstance(state, dict) else self._counted(*state)).items():
            setattr(self._metric, name, getattr(self._metric, name) + counts)

    def _pairs(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        classes, ignored = self._metric.num_classes, self._metric.ignore_index
        if scores.dim() == targets.dim() + 1 and scores.shape[1] == classes:
            scores = scores.argmax(1)
        if scores.shape != targets.shape or scores.is_floating_point():
            return None
        kept = torch.ones_like(targets, dtype=torch.bool) if ignored is None else targets != ignored
        predicted, targets = scores[kept].long(), targets[kept].long()
        for number in torch.cat([predicted, targets]).aminmax() if len(targets) else ():
            if not 0 <= number < classes:
                raise ValueError(f"{type(self._metric).__name__} has {classes} classes, and got {int(number)}.")
        return predicted, targets

    def _counted(self, predicted: Tensor, targets: Tensor) -> dict[str, Tensor]:
        right, claimed, present = (
            own.bincount(minlength=self._metric.num_classes)
            for own in (targets[predicted == targets], predicted, targets)
        )
        return {
            "tp": right,
            "fp": claimed - right,
            "fn": present - right,
            "tn": len(targets) - claimed - present + right,
        }
