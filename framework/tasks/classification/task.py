"""The task of classifiers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from framework.contracts import Columns, Review
from framework.tasks.classification.pictures import ConfusionTally
from framework.tasks.classification.scores import ClassScores
from framework.tasks.common.task import ScoringTask, without

_MOST_CLASS_COLUMNS, _TOP = 100, 5


class Classification(ScoringTask):
    """Predicts classes from a model's `scores`, and passes its other outputs on. It is the default task.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """

    @cached_property
    def _scores(self) -> ClassScores:
        return ClassScores(self.facts)

    def meaning(self, scores: Any) -> dict[str, Any]:
        return self._scores.decode(scores)

    def describe(self, targets: Any) -> dict[str, Any]:
        return self._scores.describe(targets)

    def tally(self) -> ConfusionTally:
        return ConfusionTally(self._scores)

    def present(self, predictions: Columns, medium: str) -> Columns:
        if medium == "terminal" and "similarity" in predictions:
            predictions = without(predictions, *(name for name in predictions if name.endswith("_embeds")))
        if not {"prediction", "scores"} <= predictions.keys():
            return predictions
        if not self._scores.fits(scores := torch.as_tensor(predictions["scores"])):
            return predictions
        shown, chances = without(predictions, "scores"), self._scores.probabilities(scores)
        if medium == "terminal":  # Thousands of scores would bury the answer.
            return shown | {"top": [_top(chances, row) for row in range(len(scores))]}
        return shown | {f"p({name})": own for name, own in chances.items() if len(chances) <= _MOST_CLASS_COLUMNS}

    def review(self, row: Mapping[str, Any]) -> Review:
        """The error is the loss or, without one, how sure a wrong answer was."""
        figures = {name: row[name] for name in ("confidence", "loss") if isinstance(row.get(name), int | float)}
        if "target" not in row or "prediction" not in row:
            return Review(
                figures.get("loss"), {name: row[name] for name in ("label", "labels") if name in row} | figures
            )
        true, predicted, several = _names(row, "target"), _names(row, "prediction"), isinstance(row["prediction"], list)
        shown = {"true": ", ".join(true), "predicted": ", ".join(predicted)} | figures
        is_wrong = set(predicted) != set(true) if several else predicted[0] not in true
        error = figures.get("loss")  # An ignored target has none.
        if "loss" not in row and "confidence" in figures:
            error = figures["confidence"] if is_wrong else -figures["confidence"]
        if not several:  # Among people's answers, the one that the model gave is as right as the commonest.
            true = true[:1] if is_wrong else predicted
        return Review(error, shown, is_wrong, (true, predicted) if true or several else None)


def _top(chances: Mapping[Any, torch.Tensor], row: int) -> dict[Any, float]:
    own = {name: float(column[row]) for name, column in chances.items()}
    return {name: round(own[name], 4) for name in sorted(own, key=lambda name: -own[name])[:_TOP]}


def _names(row: Mapping[str, Any], column: str) -> list[str]:
    """Return the classes of a row's `target` or `prediction`, by name if possible. An ignored target has none."""
    prefix = "target_" if column == "target" else ""
    value = next(row[key] for key in (f"{prefix}labels", f"{prefix}label", column) if key in row)
    values = value if isinstance(value, list) else [value]
    is_ignored = value is None or (isinstance(row[column], int) and row[column] < 0)
    return [] if is_ignored else [str(item) for item in values]
