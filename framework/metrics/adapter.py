"""Feeding a metric: a shipped one, a user's, or any of torchmetrics."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.contracts import implements
from framework.metrics import absent_classes
from framework.metrics.counts import Counts, is_made_of_counts
from framework.utils.files import plain


@dataclass
class MetricAdapter:
    """A metric, with the keys that it reads. Ranks call `state` for each micro-batch, and rank 0 merges in order."""

    metric: Any
    output_key: Any = None  # One key, or a tuple of them. By default the metric's own attribute, or else "scores".
    target_key: Any = None
    from_logits: bool = True
    for_task: str | None = None
    has_targets: bool = True

    def __post_init__(self) -> None:
        self.output_key = self.output_key or getattr(self.metric, "output_key", "scores")
        if isinstance(self.output_key, list):
            self.output_key = tuple(self.output_key)
        # The second argument of MeanMetric is a weight, so it gets an entry of the batch only if the config names one.
        if not self.target_key and self.has_targets and _takes_targets(self.metric):
            self.target_key = getattr(self.metric, "target_key", "targets")
        self._present: set[int] = set()
        for part in self._parts():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _never  # Only rank 0 computes: a merge would wait for ever.
        self._counts = Counts(self.metric) if is_made_of_counts(self.metric) else None
        self._scratch = copy.deepcopy(self.metric) if _has_own_states(self.metric) else None

    @property
    def output_keys(self) -> tuple[str, ...]:
        return self.output_key if isinstance(self.output_key, tuple) else (self.output_key,)

    def read(self, outputs: Mapping[str, Any]) -> Any:
        values = tuple(outputs[key] for key in self.output_keys)
        return values if isinstance(self.output_key, tuple) else values[0]

    def inputs(self, outputs: Mapping[str, Any], batch: Mapping[Any, Any], samples: int) -> tuple[Any, Any]:
        """The arguments of `state`. The second is None for a metric that takes only the outputs."""
        values = self.read(outputs)
        if self.target_key is not None:
            return values, batch[self.target_key]
        is_one_number = not isinstance(values, Tensor) or values.dim() == 0
        if is_one_number and "weight" in inspect.signature(self.metric.update).parameters:
            return values, float(samples)  # Or a mean would depend on how the split is cut into micro-batches.
        return values, None

    def reset(self) -> None:
        self.metric.reset()
        self._present.clear()

    def state(self, scores: Any, targets: Any) -> Any:
        """What rank 0 needs of a micro-batch: the metric's state or, if it has none, the outputs themselves."""
        if self._counts:
            scores = scores if self._counts.needs_only_classes else self._prepared(scores, targets)
            return self._counts.state(scores, targets), self._classes_in(scores, targets)
        if self._scratch is None:
            return scores, targets
        self._scratch.reset()
        _update(self._scratch, self._prepared(scores, targets), targets)
        return copy.deepcopy(self._scratch.state())

    def merge(self, state: Any) -> None:
        if self._counts:
            self._counts.merge(state[0])
            self._present |= state[1]
        elif self._scratch is not None:
            self.metric.merge(state)
        else:
            scores, targets = self._prepared(*state), state[1]
            _update(self.metric, scores, targets)
            self._present |= self._classes_in(scores, targets)

    def _prepared(self, scores: Any, targets: Any) -> Any:
        if not isinstance(scores, Tensor) or not scores.is_floating_point():
            return scores
        scores = torch.atleast_1d(scores)  # One sample's, after squeeze().
        return self._as_probabilities(scores.float() if scores.element_size() < 4 else scores, targets)

    def _classes_in(self, scores: Any, targets: Any) -> set[int]:
        return absent_classes.classes_in(targets, scores) if absent_classes.is_affected(self.metric) else set()

    def compute(self, name: str) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # Counts arrive without a call of update().
            value = absent_classes.mean_over(self._present, self.metric) if self._present else self.metric.compute()
        parts = value if isinstance(value, Mapping) else {"": value}
        return {name if part == "" else f"{name}/{part}": plain(item) for part, item in parts.items()}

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


def higher_is_better(name: str, metrics: Mapping[str, MetricAdapter]) -> bool | None:
    """Return whether more is better for a value that an evaluation reports, or None if its metric does not say."""
    if (stem := name.partition("/")[0]) == "loss":
        return False
    watched = next((adapter.metric for key, adapter in metrics.items() if key.partition("/")[0] == stem), None)
    said = getattr(watched, "higher_is_better", None)
    return None if said is None else bool(said)


def _takes_targets(metric: Any) -> bool:
    try:
        inspect.signature(metric.update).bind("output", "targets")
    except TypeError:
        return False
    return not any(kind.__module__ == "torchmetrics.aggregation" for kind in type(metric).__mro__)


def _update(metric: Any, scores: Any, targets: Any) -> None:
    if targets is None:
        metric.update(scores)
    else:
        metric.update(scores, targets)


def _has_own_states(metric: Any) -> bool:
    """A subclass with an `update` of its own may keep more than an inherited `state` knows of."""
    for kind in type(metric).__mro__:
        if "state" in vars(kind):
            is_method = implements(metric, "state") and implements(metric, "merge")
            return is_method and not inspect.signature(metric.state).parameters
        if "update" in vars(kind):
            break
    return False


def _classifies(kind: type) -> bool:
    return kind.__module__.startswith("torchmetrics.classification")


def _never() -> bool:
    return False
