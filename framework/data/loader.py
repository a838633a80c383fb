"""Loader workers that report errors plainly, sit out a stop signal, and never outlive their rank."""

import ctypes
import multiprocessing
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from framework.distributed.coordinator import Coordinator
from framework.distributed.signals import STOP_SIGNALS
from framework.errors import Failure, RunFailed

# Given (this worker, all workers), yields every workers-th value. It is pickled for spawned workers.
Producer = Callable[[int, int], Iterable[Any]]
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Loader:
    coordinator: Coordinator
    workers: int
    start_method: str | None
    pin_memory: bool

    def values(self, producer: Producer) -> Generator[Any, None, None]:
        """The producer's values, in order. Close the generator to end the workers."""
        if not self.workers:
            yield from producer(0, 1)
            return
        children_before = set(multiprocessing.active_children())
        iterator: Iterator[Any] | None = None
        processes = set()
        try:
            with _stop_signals_blocked():
                iterator = self._start(producer)
            processes = set(multiprocessing.active_children()) - children_before
            for value in iterator:
                if isinstance(value, Failure):
                    raise RunFailed(replace(value, rank=self.coordinator.rank, update=self.coordinator.update))
                yield value
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the iterator, whose end stops the workers.
            raise
        finally:
            del iterator
            for process in processes:
                process.kill()
                process.join()

    def _start(self, producer: Producer) -> Iterator[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores was asked for.
            return iter(
                DataLoader(
                    _Produced(producer),
                    batch_size=None,
                    collate_fn=_unchanged,
                    num_workers=self.workers,
                    pin_memory=self.pin_memory,
                    worker_init_fn=_bind_to_parent,
                    multiprocessing_context=self.start_method or ("fork" if sys.platform == "linux" else "spawn"),
                    generator=torch.Generator(),  # Or starting the workers would draw from the global one.
                )
            )


class _Produced(IterableDataset[Any]):
    def __init__(self, producer: Producer) -> None:
        self._producer = producer

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker
        try:
            yield from self._producer(worker.id, worker.num_workers)
        except Exception as error:  # DataLoader would fold the traceback into the message.
            yield Failure.of(error, 0, None)


def _unchanged(value: Any) -> Any:
    return value


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """New workers inherit the mask, which covers them until they ignore the signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _bind_to_parent(_worker: int) -> None:
    # A scheduler signals every process of a job, and the rank needs its data until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Torch's own check for a dead parent does not run while a worker is stuck in a read.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
