"""Runs together the samples that arrived while the model was busy. A lone request waits for nothing."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fastapi import HTTPException

from framework.inference.server.limits import MOST_SAMPLES

Sample = dict[str, Any]
Run = Callable[[list[Any]], Sequence[Any]]  # It gives a result for each sample.
Answer = asyncio.Future[Any]  # A sample's result, or the exception that it caused.
_MOST_WAITING = 4 * MOST_SAMPLES


class _Waiting(NamedTuple):
    sample: Any
    run: Run
    kind: Hashable
    answer: Answer


class _Abandoned(BaseException):
    """Like Ctrl-C, it passes through a model's `except Exception`."""


class Batcher:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "lockstep-model")
        self._working: asyncio.Task[None] | None = None
        self._running = threading.local()

    def __len__(self) -> int:
        return len(self._waiting)

    def refuse_if_full(self, count: int) -> None:
        if len(self) + count > _MOST_WAITING:
            raise HTTPException(429, f"{len(self):,} samples are waiting. Try again later.")

    def submit(self, sample: Any, run: Run, kind: Hashable) -> Answer:
        """Samples of one `kind` may share a call of `run`."""
        self._waiting.append(_Waiting(sample, run, kind, asyncio.get_running_loop().create_future()))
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
                groups.setdefault(item.kind, []).append(item)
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
            return list(group[0].run([item.sample for item in group]))
        except _Abandoned:
            return [None] * len(group)
        except Exception as error:
            half = len(group) // 2
            return [*self._outcomes(group[:half]), *self._outcomes(group[half:])] if half else [error]
