"""Where a model goes wrong, from the rows of a prediction file."""

import difflib
import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framework.reports.charts import Chart, Point, Series, scatter_chart

WORST, CONFUSIONS, _POINTS = 24, 12, 1500
Row = Mapping[str, Any]


class ClassScores(NamedTuple):
    name: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass
class Errors:
    """Of one task. It keeps counts and a few rows, however long the split."""

    is_regression: bool
    samples: int = 0
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    _true: Counter[str] = field(default_factory=Counter)
    _predicted: Counter[str] = field(default_factory=Counter)
    _right: Counter[str] = field(default_factory=Counter)
    _points: dict[str, list[Point]] = field(default_factory=dict)
    _stride: int = 1
    _worst: list[tuple[float, int, Row]] = field(default_factory=list)

    def add(self, index: int, row: Row) -> None:
        if self.is_regression:
            self._plot(row)
        elif "prediction" in row and "target" in row:
            self._count(names_of(row, "target"), names_of(row, "prediction"), row)
        self.samples += 1
        if (badness := _badness(row)) is not None:
            push = heapq.heappush if len(self._worst) < WORST else heapq.heappushpop
            push(self._worst, (badness, -index, row))

    def worst(self) -> list[tuple[int, Row]]:
        """Each with its index in the split."""
        return [(-index, row) for _, index, row in sorted(self._worst, reverse=True)]

    def classes(self) -> list[ClassScores]:
        """The weakest first."""
        rows = []
        for name in self._true | self._predicted:
            true, predicted, right = self._true[name], self._predicted[name], self._right[name]
            shares = (right / total if total else None for total in (predicted, true))
            rows.append(ClassScores(name, true, next(shares), next(shares), 2 * right / (true + predicted)))
        return sorted(rows, key=lambda row: (row.f1, -row.samples, row.name))

    def charts(self) -> list[Chart]:
        drawn = (scatter_chart(name, "true", [Series("", own)], diagonal=True) for name, own in self._points.items())
        return list(filter(None, drawn))

    def verdict(self, row: Row) -> dict[str, Any]:
        """What a card says of a sample."""
        shown: dict[str, Any] = {}
        if "prompt" in row:
            shown = {"prompt": row["prompt"], "written": row["text"], "reference": row["references"][0]}
        elif self.is_regression:
            for name, true, predicted in real_pairs(row):
                shown |= {f"true {name}": true, f"predicted {name}": predicted}
        elif "target" in row and "prediction" in row:
            shown = {"true": ", ".join(names_of(row, "target")), "predicted": ", ".join(names_of(row, "prediction"))}
        return shown | {key: row[key] for key in ("confidence", "loss") if isinstance(row.get(key), int | float)}

    def is_wrong(self, row: Row) -> bool:
        return not self.is_regression and _is_wrong(row)

    def _count(self, true: list[str], predicted: list[str], row: Row) -> None:
        if isinstance(row["target"], list) and not isinstance(row["prediction"], list):
            # Of people's answers, the one that the model gave is as right as the commonest.
            true = predicted if predicted[0] in true else true[:1]
        if not true and not isinstance(row["prediction"], list):
            return
        self._true.update(true)
        self._predicted.update(predicted)
        self._right.update(set(true) & set(predicted))
        if len(true) == len(predicted) == 1 and true != predicted:
            self.confusions[true[0], predicted[0]] += 1

    def _plot(self, row: Row) -> None:
        if self.samples % self._stride:
            return
        for name, true, predicted in real_pairs(row)[:8]:
            self._points.setdefault(f"predicted {name}".strip(), []).append((true, predicted))
        if any(len(own) > _POINTS for own in self._points.values()):
            self._points, self._stride = {name: own[::2] for name, own in self._points.items()}, 2 * self._stride


def names_of(row: Row, column: str) -> list[str]:
    """The classes of a row's `target` or `prediction`, by name where they have names. An ignored target has none."""
    prefix = "target_" * (column == "target")
    value = next(row[key] for key in (f"{prefix}labels", f"{prefix}label", column) if key in row)
    values = value if isinstance(value, list) else [value]
    is_ignored = value is None or (isinstance(row[column], int) and row[column] < 0)
    return [] if is_ignored else [str(item) for item in values]


def real_pairs(row: Row) -> list[tuple[str, Any, Any]]:
    """(name, true, predicted) for each target of a regression."""
    endings = [key.removeprefix("target") for key in row if key == "target" or key.startswith("target(")]
    lone = _lone_score(row)
    return [(ending[1:-1], row[f"target{ending}"], row.get(f"prediction{ending}", lone)) for ending in endings]


def as_two_classes(row: Row, threshold: float) -> Row | None:
    """None unless the row has one score, and a target of 0 or 1."""
    if not isinstance(score := _lone_score(row), float) or row.get("target") not in (0, 1):
        return None
    own = {key: row[key] for key in ("id", "loss") if key in row}
    return own | {"target": int(row["target"]), "prediction": int(score > threshold)}


def _lone_score(row: Row) -> Any:
    score = row.get("scores")
    return score[0] if isinstance(score, list) and len(score) == 1 else score


def _is_wrong(row: Row) -> bool:
    if "target" not in row or "prediction" not in row:
        return False
    true, predicted = set(names_of(row, "target")), set(names_of(row, "prediction"))
    return predicted != true if isinstance(row["prediction"], list) else not predicted <= true


def _badness(row: Row) -> float | None:
    """The loss; without one, how sure a wrong answer was, or how far a text is from its nearest reference."""
    if "loss" in row and isinstance(row["loss"], int | float | None):
        return row["loss"]  # An ignored target has none.
    if "target" in row and isinstance(sure := row.get("confidence"), float):
        return sure if _is_wrong(row) else -sure
    if row.get("references") and isinstance(row.get("text"), str):
        matchers = (difflib.SequenceMatcher(None, row["text"].split(), own.split()) for own in row["references"])
        return -max(matcher.ratio() for matcher in matchers)
    return None
