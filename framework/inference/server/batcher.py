"""Runs together the samples that arrived while the model was busy. A lone request waits for nothing."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

Sample = dict[str, Any]
Predict = Callable[[Sequence[Sample], str | None], list[dict[str, Any]]]
Answer = asyncio.Future[dict[str, Any] | Exception]


class _Waiting(NamedTuple):
    sample: Sample
    task: str | None
    answer: Answer


class _Abandoned(BaseException):
    """Like Ctrl-C, it passes through a model's `except Exception`."""


class Batcher:
    def __init__(self, predict: Predict, batch_size: int) -> None:
        self._predict, self._batch_size = predict, batch_size
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "lockstep-model")
        self._working: asyncio.Task[None] | None = None
        self._running = threading.local()

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, sample: Sample, task: str | None) -> Answer:
        self._waiting.append(_Waiting(sample, task, asyncio.get_running_loop().create_future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return self._waiting[-1].answer

    def withdraw(self, answers: Sequence[Answer]) -> None:
        """Nobody waits for these any more."""
        if sum(answer.cancel() for answer in answers):
            self._waiting = deque(item for item in self._waiting if not item.answer.done())

    def stop_if_abandoned(self, *_: object) -> None:
        """Stop if nobody waits for the answers any more. The model calls this between its steps."""
        if (group := getattr(self._running, "group", None)) and all(item.answer.done() for item in group):
            raise _Abandoned

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _work(self) -> None:
        while self._waiting:
            groups: dict[Any, list[_Waiting]] = {}
            for _ in range(min(len(self._waiting), self._batch_size)):
                item = self._waiting.popleft()
                groups.setdefault((item.task, frozenset(item.sample)), []).append(item)
            for group in groups.values():
                outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, self._outcomes, group)
                for item, outcome in zip(group, outcomes, strict=True):
                    if not item.answer.done():
                        item.answer.set_result(outcome)

    def _outcomes(self, group: list[_Waiting]) -> list[Any]:
        """A bad sample fails its own request, and no other."""
        self._running.group = group
        try:
            self.stop_if_abandoned()
            return list(self._predict([item.sample for item in group], group[0].task))
        except _Abandoned:
            return [None] * len(group)
        except Exception as error:
            half = len(group) // 2
            return [*self._outcomes(group[:half]), *self._outcomes(group[half:])] if half else [error]
