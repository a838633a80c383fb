"""Recording what one step does to its module, so that any rank can do the same, once, or not at all."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.lightning.logged import Entry
from framework.lightning.state import Change, ModuleState, Path

Key = tuple[Any, ...]


@dataclass
class Record:
    """The events are in their order, by keys that are alike in the records of one batch's parts.

    ("metric", name, method, turn) has a call's arguments, ("log", entry, turn, source) a value and its batch size,
    and ("state", kind, path) a change of an attribute. ("loss",), ("output",) and ("batch",) are the step's own.
    """

    samples: int
    events: dict[Key, Any] = field(default_factory=dict)
    reads_state: bool = False  # Whether what it did may depend on the batches before it.
    operations: int = 0  # In the graph of a part's loss.


class Journal:
    def __init__(self, state: ModuleState) -> None:
        self._state = state
        self.record: Record | None = None  # While a step runs.
        self._turns: Counter[Key] = Counter()
        self._results: dict[int, tuple[Key, Any]] = {}  # By the id of a metric's result: its source, and itself.
        self._is_in_metric = False

    @contextmanager
    def recording(self, samples: int, adds: Callable[[Path], bool] | None = None) -> Iterator[Record]:
        """Where `adds` agrees, a number that changes is recorded by its increase, which a batch's parts can add up."""
        record = self.record = Record(samples)
        try:
            with self._state.on_copies() as changes:
                for name, metric in self._state.metrics.items():
                    # A collection's `items` hands one member's state to those that share it.
                    methods = ("items",) if isinstance(metric, nn.ModuleDict) else ()
                    for method in ("forward", "update", "reset", "compute", *methods):
                        vars(metric)[method] = functools.partial(self._call, name, method, getattr(metric, method))
                yield record
        finally:
            self.record, self._turns, self._results = None, Counter(), {}
        for change in changes:
            if adds and change.kind == "set" and _can_subtract(change.value, change.before) and adds(change.path):
                change = Change("add", change.path, change.value - change.before)
            record.events["state", change.kind, change.path] = detached(change.value)
            record.reads_state |= change.kind != "extend"

    def note_logged(self, entry: Entry, given: Any, number: Tensor | None, batch_size: int | None) -> None:
        """A metric's result is noted by its source, since that of a whole batch may be no mean over its parts."""
        assert self.record
        source, _ = self._results.get(id(given), (None, None))
        self.record.events[*self._next("log", entry), source] = None if source else number, batch_size

    def _next(self, *key: Any) -> Key:
        self._turns[key] += 1
        return (*key, self._turns[key])

    def _call(self, name: str, method: str, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if self._is_in_metric or self.record is None:
            return function(*arguments, **options)
        key = self._next("metric", name, method)
        if method == "compute":
            self.record.reads_state = True
        else:
            self.record.events[key] = detached((arguments, options))
        self._is_in_metric = True
        try:
            result = function(*arguments, **options)
        finally:
            self._is_in_metric = False
        if method == "forward":
            parts = result if isinstance(result, dict) else {None: result}
            self._results |= {id(own): ((key, part), own) for part, own in parts.items() if isinstance(own, Tensor)}
        return result


def detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.dim() else value.detach().clone()  # A loss is often added to in place.
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return {key: detached(item) for key, item in value.items()} if type(value) is dict else value


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf"
    if isinstance(value, Tensor):
        return value.dtype != torch.bool
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _can_subtract(now: Any, before: Any) -> bool:
    if not is_numeric(now) or not is_numeric(before):
        return False
    is_zero = isinstance(before, int | float) and before == 0  # A sum of tensors often starts so.
    return is_zero or getattr(now, "shape", ()) == getattr(before, "shape", ())
