"""The task of a dataset that names none."""

from typing import Any

from framework.tasks.classification.task import Classification
from framework.tasks.regression.task import Regression
from framework.tasks.video.task import VideoClassification, VideoRegression


def default_task(info: dict[str, Any]) -> Any:
    if "video_statistics" in info:
        return VideoRegression(info) if info.get("real_targets") else VideoClassification(info)
    return Regression(info) if info.get("real_targets") else Classification(info)
