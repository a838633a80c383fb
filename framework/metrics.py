"""The default metric, and the adapter that feeds any torchmetrics metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Accuracy:
    """The share of targets whose class has the highest score. It needs neither `num_classes` nor a slow import."""

    higher_is_better = True

    def __init__(self, ignore_index: int = -100, class_dim: int = -1) -> None:
        self._ignore_index, self._class_dim = ignore_index, class_dim
        self.reset()

    def reset(self) -> None:
        self._correct = self._total = 0

    def update(self, scores: Tensor, targets: Tensor) -> None:
        if targets.shape == scores.shape and scores.shape[self._class_dim] > 1:
            targets = targets.argmax(self._class_dim)
        predicted = scores.argmax(self._class_dim)
        if scores.dim() < 2 or scores.shape[self._class_dim] < 2 or predicted.numel() != targets.numel():
            raise ValueError(
                f"accuracy needs a score for each class and a class for each target, not shapes {list(scores.shape)} "
                f"and {list(targets.shape)}. If this is no classification, set metrics.accuracy=null."
            )
        targets = targets.reshape(predicted.shape).long()
        self._correct += int((predicted == targets).sum())
        self._total += int((targets != self._ignore_index).sum())

    def compute(self) -> float:
        return self._correct / self._total if self._total else float("nan")


@dataclass
class MetricAdapter:
    """A metric, with the keys that it reads. It lives on rank 0's CPU, and sees every sample in the dataset's order."""

    metric: Any
    output_key: str = "scores"
    target_key: str = "targets"
    from_logits: bool = True

    def __post_init__(self) -> None:
        for part in self._parts():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _never  # Only rank 0 computes: a merge would wait for ever.

    def update(self, scores: Any, targets: Any) -> None:
        if isinstance(scores, Tensor) and scores.is_floating_point():
            scores = self._as_probabilities(scores.float() if scores.element_size() < 4 else scores, targets)
        self.metric.update(scores, targets)

    def compute(self, name: str) -> dict[str, Any]:
        value = self.metric.compute()
        values = (
            {f"{name}/{part}": item for part, item in value.items()} if isinstance(value, Mapping) else {name: value}
        )
        return {key: plain(item) for key, item in values.items()}

    def _parts(self) -> list[Any]:
        return list(self.metric.modules()) if isinstance(self.metric, torch.nn.Module) else [self.metric]

    def _as_probabilities(self, scores: Tensor, targets: Any) -> Tensor:
        """torchmetrics guesses for each batch whether it holds logits. Leave it nothing to guess."""
        names = [kind.__name__ for part in self._parts() for kind in type(part).__mro__ if _classifies(kind)]
        task = next(
            (task for name in names for task in ("Binary", "Multilabel", "Multiclass") if name.startswith(task)), None
        )
        if task is None or any("Hinge" in name for name in names):
            return scores
        scores = scores.double()
        if task == "Binary" and scores.shape == (*targets.shape, 2):
            scores = scores[..., 1] - scores[..., 0] if self.from_logits else scores[..., 1]
        elif task == "Binary":
            scores = scores.reshape(targets.shape)
        if not self.from_logits:
            return scores
        if task == "Multiclass":
            return scores.softmax(1)
        if any(name.endswith(("AUROC", "AveragePrecision")) for name in names) and self._is_unbinned():
            # Only the order counts here, and a sigmoid rounds every logit above 37 to 1.
            return 0.5 + scores / (2 + 2 * scores.abs())
        return scores.sigmoid()

    def _is_unbinned(self) -> bool:
        return all(getattr(part, "thresholds", None) is None for part in self._parts())


def plain(value: Any) -> Any:
    """Numbers and lists, for JSON."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _classifies(kind: type) -> bool:
    return kind.__module__.startswith("torchmetrics.classification")


def _never() -> bool:
    return False
