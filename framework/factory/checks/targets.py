"""Finding out whether targets are real numbers, where the dataset does not say, so that none is scored as a class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from framework.config.instantiate import Component
from framework.data.loading.inspection import single_samples
from framework.errors import SettingError
from framework.factory.components import Components
from framework.factory.datasets import Data
from framework.losses.classification import CrossEntropy
from framework.losses.tensor_loss import is_regression
from framework.metrics.accuracy import Accuracy
from framework.targets.kinds import info_of
from framework.targets.regression import RealValues, are_distributions, are_one_hot

_SAMPLES = 32
_DECLARED = ("real_targets", "classes", "multi_label", "soft_targets")
_IF_CLASSES = "If they are classes, make them integers, or name the classes in dataset.classes or info()."


def with_target_kinds(data: Data, components: Components) -> Data:
    """The same data, with `real_targets` in the info of each task that has them."""
    split = next(iter(data.readers))
    real = [task for task in data.keys[split] if _has_real_targets(data, split, task, components)]
    info, fact = dict(data.info), RealValues().info()
    if None in real:
        info |= fact
    elif real:
        info["tasks"] = {task: own | fact if task in real else own for task, own in info["tasks"].items()}
    return replace(data, info=info)


def _has_real_targets(data: Data, split: str, task: str | None, components: Components) -> bool:
    first = data.first_batches[split][task].get("targets")
    if not isinstance(first, Tensor) or any(name in info_of(data.info, task) for name in _DECLARED):
        return False
    losses = [loss.target for loss in _losses_on_targets(components, task)]
    regresses = any(map(is_regression, losses))
    if not first.is_floating_point() and not regresses:
        return False
    batches = single_samples(data.readers[split], task, _SAMPLES)
    targets = [found.cpu() for batch in batches if isinstance(found := batch.get("targets"), Tensor)]
    if regresses:
        return not are_one_hot(targets)
    return not are_distributions(targets)


def _losses_on_targets(components: Components, task: str | None) -> list[Component]:
    losses = components.group("losses").values()
    return [loss for loss in losses if loss.options.get("for_task") in (None, task) and _reads_targets(loss)]


def _reads_targets(entry: Component) -> bool:
    return bool(entry.spec.get("target_key", "targets") == "targets")


def refuse_real_targets(entry: Component, info: Mapping[str, Any]) -> None:
    """Refuse a loss or a metric of classes, if the targets are real numbers."""
    if not info.get("real_targets") or entry.target not in (CrossEntropy, Accuracy) or not _reads_targets(entry):
        return
    instead = "torch.nn.MSELoss" if entry.target is CrossEntropy else "torchmetrics.MeanAbsoluteError"
    problem = f"is for classes, and the targets are real numbers. Set it to null, and add one such as {instead}."
    if entry.target is Accuracy:
        problem += " For targets of 0 and 1, there is {_target_: torchmetrics.Accuracy, task: binary}."
    raise SettingError(entry.key, f"{problem}\n{_IF_CLASSES}")
