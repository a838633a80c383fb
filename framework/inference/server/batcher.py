"""Runs together the samples that arrived while the model was busy. A lone request waits for nothing."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

Sample = dict[str, Any]
Predict = Callable[[Sequence[Sample], str | None], list[dict[str, Any]]]


class _Waiting(NamedTuple):
    sample: Sample
    task: str | None
    answer: asyncio.Future[dict[str, Any]]


class Batcher:
    def __init__(self, predict: Predict, batch_size: int) -> None:
        self._predict, self._batch_size = predict, batch_size
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "lockstep-model")
        self._working: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, sample: Sample, task: str | None) -> asyncio.Future[dict[str, Any]]:
        self._waiting.append(_Waiting(sample, task, asyncio.get_running_loop().create_future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return self._waiting[-1].answer

    def close(self) -> None:
        self._thread.shutdown()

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
                        (item.answer.set_exception if isinstance(outcome, Exception) else item.answer.set_result)(
                            outcome
                        )

    def _outcomes(self, group: list[_Waiting]) -> list[Any]:
        """A bad sample fails its own request, and no other."""
        try:
            return list(self._predict([item.sample for item in group], group[0].task))
        except Exception as error:
            half = len(group) // 2
            return [*self._outcomes(group[:half]), *self._outcomes(group[half:])] if half else [error]
