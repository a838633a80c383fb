"""The task of regressions."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from framework.contracts import Columns, Review
from framework.tasks.common.task import ScoringTask, without
from framework.tasks.regression.pictures import TARGETS_PLOTTED, ScatterTally


class Regression(ScoringTask):
    """Takes a model's `scores` as the predicted numbers. It is the default task where the targets are real numbers.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """

    @property
    def _names(self) -> list[str]:
        return list(self.facts.get("target_names") or ())

    def meaning(self, scores: Any) -> dict[str, Any]:
        return _columns("prediction", scores, self._names)

    def describe(self, targets: Any) -> dict[str, Any]:
        return _columns("target", targets, self._names or [""])

    def tally(self) -> ScatterTally:
        return ScatterTally(self._names)

    def present(self, predictions: Columns, medium: str) -> Columns:
        repeats_scores = any(name.partition("(")[0] == "prediction" for name in predictions)
        return without(predictions, "scores") if repeats_scores else predictions

    def review(self, row: Mapping[str, Any]) -> Review:
        score = row.get("scores")
        lone = score[0] if isinstance(score, list) and len(score) == 1 else score
        endings = [key.removeprefix("target") for key in row if key == "target" or key.startswith("target(")]
        pairs = {end[1:-1]: (row[f"target{end}"], row.get(f"prediction{end}", lone)) for end in endings}
        shown: dict[str, Any] = {}
        for name, (true, predicted) in pairs.items():
            shown |= {f"true {name}": true, f"predicted {name}": predicted}
        if not pairs:
            shown = {name: value for name, value in row.items() if name.startswith("prediction")}
        if isinstance(loss := row.get("loss"), int | float):
            shown["loss"] = loss
        return Review(shown.get("loss"), shown, numbers=dict(list(pairs.items())[:TARGETS_PLOTTED]))


def _columns(title: str, values: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    if not names or not isinstance(values, Tensor) or values.numel() != len(values) * len(names):
        return {}
    titles = [f"{title}({name})" for name in names] if len(names) > 1 else [title]
    return dict(zip(titles, values.reshape(len(values), -1).T.tolist(), strict=True))
