"""Which kind of target a dataset has, by its `info()`."""

from collections.abc import Mapping
from typing import Any

from framework.targets.base import TargetKind
from framework.targets.classes import Answers, MultiLabel, OneClass
from framework.targets.regression import RealValues


def info_of(info: Mapping[str, Any], task: str | None) -> Mapping[str, Any]:
    """A dataset's info or, in a mixture, one task's."""
    own: Mapping[str, Any] = info.get("tasks", {}).get(task, info)
    return own


def kind_of(info: Mapping[str, Any]) -> TargetKind:
    if info.get("real_targets"):
        return RealValues(info.get("target_names") or ())
    kind = MultiLabel if info.get("multi_label") else Answers if info.get("soft_targets") else OneClass
    return kind(info.get("classes") or ())
