"""What an evaluation keeps for the loggers: each task's tally, a few samples to draw, and a few generated texts."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

from framework.contracts import Output, Tally
from framework.data.loading.batches import MicroBatch
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import has_targets, sample_to_draw
from framework.data.task_adapter import TaskAdapters
from framework.evaluation.sheets import sheet_of
from framework.targets.outputs import rows_of

DRAWN = 12


class Candidate(NamedTuple):
    """A sample that may be drawn. Candidates sort from the worst, and those with equal errors in the split's order."""

    negative_error: float
    position: int
    row: dict[str, Any]


class Observed(NamedTuple):
    """What a rank sends to rank 0 about one micro-batch."""

    tally: Any
    candidates: list[Candidate]


class Diagnostics:
    def __init__(self, tasks: TaskAdapters, dataset: Any) -> None:
        self._tasks, self._dataset = tasks, dataset
        self._tallies: dict[str | None, Tally] = {}
        self._spread = set() if is_stream(dataset) else set(spread(len(dataset), DRAWN))
        # Both go by the part of a mixture. A rank sends only what is among its own worst, since a mask is large.
        self._own_worst: dict[str | None, list[Candidate]] = defaultdict(list)
        self._worst: dict[str | None, list[Candidate]] = defaultdict(list)
        self.texts: dict[str | None, list[dict[str, Any]]] = defaultdict(list)  # By the part of a mixture.
        self.pictures: dict[str, Image.Image] = {}  # The user's own, by name.

    def is_labelled(self, task: str | None) -> bool:
        return has_targets(self._dataset, task)

    def wants_predictions(self, micro_batch: MicroBatch) -> bool:
        task = self._tasks[micro_batch.task]
        if not task.has("draw") or task.generates or not self._spread:
            return False
        is_reviewed = task.has("review") and self.is_labelled(micro_batch.task)
        return is_reviewed or not self._spread.isdisjoint(micro_batch.indices)

    def observe(self, micro_batch: MicroBatch, output: Output, columns: Mapping[str, Any]) -> Observed:
        """This runs on the rank that has the micro-batch. `columns` are a prediction file's, if they were wanted."""
        tally = self._tally(micro_batch.task)
        state = tally.state(output, micro_batch.batch, micro_batch.indices) if tally else None
        return Observed(state, self._candidates(micro_batch, columns) if columns else [])

    def merge(self, task: str | None, observed: Observed) -> None:
        if tally := self._tally(task):
            tally.merge(observed.tally)
        if observed.candidates:
            self._worst[task] = _worst_of(self._worst[task] + observed.candidates)

    def draw(self) -> dict[str, Image.Image]:
        pictures = {task: dict(tally.pictures()) for task, tally in self._tallies.items()}
        for task, worst in self._worst.items():
            draw = self._tasks[task].draw
            drawn = [(own.row["id"], draw(sample_to_draw(self._dataset, own.position), own.row)) for own in worst]
            pictures.setdefault(task, {})["samples"] = sheet_of(drawn)
        return {_named(name, task): picture for task, own in pictures.items() for name, picture in own.items()}

    def _candidates(self, micro_batch: MicroBatch, columns: Mapping[str, Any]) -> list[Candidate]:
        """Where no review gives an error, the candidates are spread evenly over the split."""
        name, found = micro_batch.task, []
        task, is_labelled = self._tasks[name], self.is_labelled(name)
        for position, row in zip(map(int, micro_batch.indices), rows_of(columns), strict=True):
            error = task.review(row, is_labelled).error
            if error is not None:
                found.append(Candidate(-math.inf if math.isnan(error) else -float(error), position, row))
            elif position in self._spread:
                found.append(Candidate(math.inf, position, row))
        self._own_worst[name] = _worst_of(self._own_worst[name] + found)
        return [own for own in self._own_worst[name] if own.position in micro_batch.indices]

    def _tally(self, task: str | None) -> Tally | None:
        if task not in self._tallies and self._tasks[task].has("tally"):
            self._tallies[task] = self._tasks[task].own.tally()
        return self._tallies.get(task)


def spread(size: int, count: int) -> list[int]:
    """Return up to `count` indices, evenly spread over a split."""
    return sorted({number * size // count for number in range(count)}) if size else []


def _worst_of(candidates: list[Candidate]) -> list[Candidate]:
    return heapq.nsmallest(DRAWN, candidates, key=lambda own: own[:2])


def _named(name: str, task: str | None) -> str:
    """In a mixture, the part's name follows the picture's kind, as in `predictions/houses/price`."""
    kind, slash, rest = name.partition("/")
    return name if task is None else f"{kind}/{task}{slash}{rest}"
