"""Loader workers that report errors plainly, sit out a stop signal, and never outlive their rank."""

import functools
import gc
import multiprocessing
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from framework.data.loading.dataset_state import reopen_inherited_files
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.signals import STOP_SIGNALS, signal_when_orphaned
from framework.errors import Failure, RunFailed
from framework.utils.console import FILE_ONLY, log

# Given (this worker, all workers), yields every workers-th value. It is pickled for spawned workers.
Producer = Callable[[int, int], Iterable[Any]]
_FORK_SECONDS = 3


@dataclass(frozen=True)
class WorkerPool:
    coordinator: Coordinator
    workers: int
    start_method: str | None
    pin_memory: bool
    one_thread: bool = False  # Read on one thread even without workers, so that samples round as they do in those.

    def values(self, producer: Producer) -> Generator[Any, None, None]:
        """The producer's values, in order. Close the generator to end the workers."""
        if not self.workers:
            yield from _on_one_thread(producer(0, 1)) if self.one_thread else producer(0, 1)
            return
        method = self.start_method or ("fork" if sys.platform == "linux" else "spawn")
        # A fork copies the locks that other threads hold at that moment, and the worker then never starts.
        # Collectives leave such threads busy, so a worker that shows no sign of life is forked again.
        limits = (_FORK_SECONDS, 4 * _FORK_SECONDS, None) if method == "fork" else (None,)
        for limit in limits:
            if (yield from self._from_workers(producer, method, limit)):
                return
            log.warning("A loader worker did not start. Starting the workers again.", extra=FILE_ONLY)

    def _from_workers(self, producer: Producer, method: str, limit: float | None) -> Generator[Any, None, bool]:
        """Return False, having yielded nothing, if a worker has not started within `limit` seconds."""
        children_before = set(multiprocessing.active_children())
        started = multiprocessing.RawArray("b", self.workers) if limit else None
        iterator: Iterator[Any] | None = None
        processes = set()
        try:
            with _stop_signals_blocked():
                iterator = self._start(producer, method, started)
            processes = set(multiprocessing.active_children()) - children_before
            if limit and not _all_set_within(started, limit):
                return False
            for value in iterator:
                if isinstance(value, Failure):
                    raise RunFailed(replace(value, rank=self.coordinator.rank, update=self.coordinator.update))
                yield value
            return True
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the iterator, whose end stops the workers.
            raise
        finally:
            del iterator
            for process in processes:
                process.kill()
                process.join()

    def _start(self, producer: Producer, method: str, started: Any) -> Iterator[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores was asked for.
            return iter(
                DataLoader(
                    _Produced(producer),
                    batch_size=None,
                    collate_fn=_unchanged,
                    num_workers=self.workers,
                    pin_memory=self.pin_memory,
                    worker_init_fn=functools.partial(_set_up_worker, started),
                    multiprocessing_context=method,
                    generator=torch.Generator(),  # Or starting the workers would draw from the global one.
                )
            )


def _on_one_thread(values: Iterable[Any]) -> Iterator[Any]:
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        for value in values:
            torch.set_num_threads(threads)
            yield value
            torch.set_num_threads(1)
    finally:
        torch.set_num_threads(threads)


def _all_set_within(flags: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not all(flags) and time.monotonic() < deadline:
        time.sleep(0.002)
    return all(flags)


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


def _set_up_worker(started: Any, worker: int) -> None:
    gc.freeze()  # The parent's garbage is not for this process to finalise: its threads are not here.
    # A scheduler signals every process of a job, and the rank needs its data until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Torch's own check for a dead parent does not run while a worker is stuck in a read.
    signal_when_orphaned(signal.SIGKILL)
    reopen_inherited_files()
    if started is not None:
        started[worker] = 1
