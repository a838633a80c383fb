"""What an evaluation keeps for the loggers: each task's tally, a few samples to draw, and a few generated texts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from framework.contracts import Output, Tally
from framework.data.loading.batches import MicroBatch
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import locate, sample_to_draw
from framework.data.task_adapter import TaskAdapters
from framework.targets.outputs import rows_of

_DRAWN, _TILE, _GAP, _COLUMNS = 12, 256, 8, 4


class Observed(NamedTuple):
    """What a rank sends to rank 0 about one micro-batch."""

    tally: Any
    predictions: dict[int, dict[str, Any]]  # By index, of the samples to draw.


class Diagnostics:
    def __init__(self, tasks: TaskAdapters, dataset: Any) -> None:
        self._tasks, self._dataset = tasks, dataset
        self._tallies: dict[str | None, Tally] = {}
        self._to_draw = set() if is_stream(dataset) else set(spread(len(dataset), _DRAWN))
        self._predictions: dict[int, dict[str, Any]] = {}
        self.texts: dict[str | None, list[dict[str, Any]]] = defaultdict(list)  # By the part of a mixture.
        self.pictures: dict[str, Image.Image] = {}  # The user's own, by name.

    def wants_predictions(self, micro_batch: MicroBatch) -> bool:
        task = self._tasks[micro_batch.task]
        return task.has("draw") and not task.generates and not self._to_draw.isdisjoint(micro_batch.indices)

    def observe(self, micro_batch: MicroBatch, output: Output, predictions: Mapping[str, Any]) -> Observed:
        """This runs on the rank that has the micro-batch. `predictions` may be empty unless they were wanted."""
        tally, indices = self._tally(micro_batch.task), micro_batch.indices
        rows = zip(indices, rows_of(predictions), strict=True) if self.wants_predictions(micro_batch) else ()
        state = tally.state(output, micro_batch.batch, indices) if tally else None
        return Observed(state, {int(index): row for index, row in rows if index in self._to_draw})

    def merge(self, task: str | None, observed: Observed) -> None:
        if tally := self._tally(task):
            tally.merge(observed.tally)
        self._predictions |= observed.predictions

    def draw(self) -> dict[str, Image.Image]:
        pictures = {task: dict(tally.pictures()) for task, tally in self._tallies.items()}
        drawn = defaultdict(list)
        for index, row in sorted(self._predictions.items()):
            task = locate(self._dataset, index)[0]
            drawn[task].append(self._tasks[task].draw(sample_to_draw(self._dataset, index), row))
        for task, tiles in drawn.items():
            pictures.setdefault(task, {})["samples"] = sheet_of(tiles)
        return {_named(name, task): picture for task, own in pictures.items() for name, picture in own.items()}

    def _tally(self, task: str | None) -> Tally | None:
        if task not in self._tallies and self._tasks[task].has("tally"):
            self._tallies[task] = self._tasks[task].own.tally()
        return self._tallies.get(task)


def spread(size: int, count: int) -> list[int]:
    """Return up to `count` indices, evenly spread over a split."""
    return sorted({number * size // count for number in range(count)}) if size else []


def sheet_of(pictures: Sequence[Image.Image]) -> Image.Image:
    side, rows = _TILE + _GAP, -(-len(pictures) // _COLUMNS)
    sheet = Image.new("RGB", (side * min(len(pictures), _COLUMNS) + _GAP, side * rows + _GAP), "white")
    for number, picture in enumerate(pictures):
        tile = ImageOps.contain(picture.convert("RGB"), (_TILE, _TILE), Image.Resampling.BOX)
        sheet.paste(tile, (_GAP + side * (number % _COLUMNS), _GAP + side * (number // _COLUMNS)))
    return sheet


def _named(name: str, task: str | None) -> str:
    """In a mixture, the part's name follows the picture's kind, as in `predictions/houses/price`."""
    kind, slash, rest = name.partition("/")
    return name if task is None else f"{kind}/{task}{slash}{rest}"
