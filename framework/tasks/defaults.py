"""The task of a dataset that names none."""

from typing import Any

from framework.tasks.classification.task import Classification
from framework.tasks.regression.task import Regression


def default_task(info: dict[str, Any]) -> Any:
    return Regression(info) if info.get("real_targets") else Classification(info)
