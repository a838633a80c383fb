"""Where a model goes wrong, from the rows of a prediction file."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framework.contracts import Review
from framework.reports.charts import Chart, Point, Series, scatter_chart

WORST, CONFUSIONS, _POINTS = 24, 12, 1500
PredictionRow = Mapping[str, Any]


class Judged(NamedTuple):
    position: int  # In the split.
    row: PredictionRow
    review: Review


class ClassScores(NamedTuple):
    name: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass
class Errors:
    """The reviews of one task's predictions. It keeps counts and a few rows, however long the split."""

    samples: int = 0
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    _true: Counter[str] = field(default_factory=Counter)
    _predicted: Counter[str] = field(default_factory=Counter)
    _right: Counter[str] = field(default_factory=Counter)
    _points: dict[str, list[Point]] = field(default_factory=dict)
    _stride: int = 1
    _worst: list[tuple[float, int, Judged]] = field(default_factory=list)
    _first: list[Judged] = field(default_factory=list)

    def add(self, position: int, row: PredictionRow, review: Review) -> None:
        self._plot(review.numbers)
        if review.classes:
            self._count(*review.classes)
        self.samples += 1
        if len(self._first) < WORST:
            self._first.append(Judged(position, row, review))
        if review.error is not None:
            push = heapq.heappush if len(self._worst) < WORST else heapq.heappushpop
            push(self._worst, (float(review.error), -position, Judged(position, row, review)))

    @property
    def is_ranked(self) -> bool:
        return bool(self._worst)

    def shown(self) -> list[Judged]:
        """Return the worst samples or, where no review gave an error, the first."""
        return [judged for *_, judged in sorted(self._worst, reverse=True)] or self._first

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

    def _count(self, true: Sequence[str], predicted: Sequence[str]) -> None:
        self._true.update(true)
        self._predicted.update(predicted)
        self._right.update(Counter(true) & Counter(predicted))
        if len(true) == len(predicted) == 1 and true[0] != predicted[0]:
            self.confusions[true[0], predicted[0]] += 1

    def _plot(self, numbers: Mapping[str, Point]) -> None:
        if self.samples % self._stride:
            return
        for name, point in numbers.items():
            self._points.setdefault(f"predicted {name}".strip(), []).append(point)
        if any(len(own) > _POINTS for own in self._points.values()):
            self._points, self._stride = {name: own[::2] for name, own in self._points.items()}, 2 * self._stride


def as_two_classes(row: PredictionRow, threshold: float) -> Review | None:
    """Under a binary loss, one score and a target of 0 or 1 are two classes. Return None for any other row."""
    score = row.get("scores")
    score = score[0] if isinstance(score, list) and len(score) == 1 else score
    if not isinstance(score, float) or row.get("target") not in (0, 1):
        return None
    true, predicted = str(int(row["target"])), str(int(score > threshold))
    shown = {"true": true, "predicted": predicted} | {name: row[name] for name in row.keys() & {"loss"}}
    return Review(row.get("loss"), shown, true != predicted, ([true], [predicted]))
