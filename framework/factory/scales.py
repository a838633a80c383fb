"""What `objective=regression` needs to know of the training split's targets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.data.loading.inspection import single_samples
from framework.errors import DataError, SettingError
from framework.factory.components import Components
from framework.factory.datasets import Data
from framework.losses.regression import Regression
from framework.targets.kinds import info_of
from framework.targets.regression import RealValues
from framework.targets.scaling import SCALED

_NEAR = 3  # Deviations between two means, and the ratio of two deviations.
_MOST_DEVIATIONS = 1e6  # From zero to a target's mean. There, 32 bits round by about 3% of a deviation.
_SAMPLES = 1024  # This many are read if a dataset's targets come only with its items.


def with_scales(data: Data, components: Components, inherited: Mapping[str, Any], trains: bool) -> Data:
    """`inherited` is the info of the run whose weights this one starts from."""
    for entry in (entry for entry in components.group("losses").values() if entry.target is Regression):
        task = data.task_of(entry)
        if task is None and "tasks" in data.info:
            raise SettingError(entry.key, "needs a for_task in a mixture, since each task has a scale of its own.")
        own = info_of(data.info, task)
        if SCALED not in own and "train" in data.readers and (values := _targets(data, task)) is not None:
            if "classes" in own or own.get("num_classes", values.shape[1]) != values.shape[1]:
                raise SettingError(entry.key, "is for numbers, and this dataset's targets are classes.")
            own = _described(own, values, entry.argument("scale") is not False)
            own |= _kept(own, info_of(inherited, task), trains)
            data = replace(data, info=own if task is None else data.info | {"tasks": data.info["tasks"] | {task: own}})
    return data


def _targets(data: Data, task: str | None) -> Any:
    reader = data.readers["train"]
    if (known := getattr(reader.dataset.part(task) if task else reader.dataset, "all_real_targets", None)) is not None:
        return known
    found = [own for batch in single_samples(reader, task, _SAMPLES) if isinstance(own := batch.get("targets"), Tensor)]
    # A map, such as of depth, is one target with many values.
    rows = [own.double().cpu().numpy().reshape((1, -1) if own.dim() <= 2 else (-1, 1)) for own in found]
    return np.concatenate([own[:: 1 + len(own) // _SAMPLES] for own in rows]) if rows else None


def _described(info: Mapping[str, Any], values: Any, scales: bool) -> dict[str, Any]:
    if not np.isfinite(values.astype(np.float32)).all():
        raise DataError("dataset: a target of the train split is NaN, infinite or too large for 32 bits. Correct it.")
    facts = RealValues(info.get("target_names") or list(map(str, range(values.shape[1])))).info()
    spread, varies = values.std(0), values.max(0) > values.min(0)
    if (varies & (abs(values.mean(0)) > _MOST_DEVIATIONS * spread)).any():
        raise DataError(
            "dataset: a target varies by less than a millionth of its size, which 32 bits would round away. "
            "Subtract a constant from it."
        )
    deviations = [value or 1.0 for value in _rounded(spread)]
    return {**info, **facts, SCALED: scales} | (
        {"target_mean": _rounded(values.mean(0)), "target_std": deviations} if scales else {}
    )


def _kept(own: Mapping[str, Any], theirs: Mapping[str, Any], trains: bool) -> dict[str, Any]:
    """The weights stand for their own run's scale. Training takes a new one only for quite other targets."""
    keys = ("target_mean", "target_std")
    if not (own[SCALED] and theirs.get(SCALED)) or len(theirs["target_std"]) != len(own["target_std"]):
        return {}
    mean, deviation, their_mean, their_deviation = (np.array(info[key]) for info in (own, theirs) for key in keys)
    is_near = (abs(mean - their_mean) < _NEAR * their_deviation) & (
        abs(np.log(deviation / their_deviation)) < np.log(_NEAR)
    )
    return {key: theirs[key] for key in keys} if is_near.all() or not trains else {}


def _rounded(values: Any) -> list[float]:
    """A resume compares them, perhaps on a machine that adds in another order."""
    return [float(f"{value:.6g}") for value in values]
