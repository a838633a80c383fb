"""Workers that are forked from the `train` command, so that a node imports torch once and not once a worker.

They are forked before the user's code is imported. That code may start CUDA or threads, which a fork cannot copy.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from framework.launchers.processes.worker_main import work
from framework.utils.imports import heavy_imports, import_training_libraries

ELASTIC_STARTS = 3  # An elastic job pre-forks for two restarts too. A waiting fork shares its memory with the launcher.
_MOST_PREFORKED = 192


class PreforkedWorker:
    """A process that waits to be made a worker. It has what `WorkerGroup` uses of a `Popen`."""

    def __init__(self, pid: int, pipe: int) -> None:
        self.pid, self.pipe = pid, pipe
        self._process = psutil.Process(pid)
        self._code: int | None = None

    def begin(self, *arguments: object) -> None:
        with suppress(BrokenPipeError), open(self.pipe, "w") as pipe:  # If it has been killed, `poll` will say so.
            json.dump([str(argument) for argument in arguments], pipe)

    def dismiss(self) -> None:
        os.close(self.pipe)
        self.send_signal(signal.SIGKILL)
        self.wait(5)

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float) -> int | None:
        if self._code is None:
            with suppress(psutil.TimeoutExpired):
                self._code = int(self._process.wait(timeout) or 0)
        return self._code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


@contextmanager
def preforked_workers(count: int) -> Iterator[list[PreforkedWorker]]:
    """A launcher takes what it needs from the list. Where there are too few, it starts new interpreters."""
    preforked: list[PreforkedWorker] = []
    if sys.platform != "linux" or threading.active_count() > 1 or count > _MOST_PREFORKED:
        count = 0
    if count:
        with heavy_imports():
            import_training_libraries()
        sys.stdout.flush()
        sys.stderr.flush()
    for _ in range(count):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            for pipe in (writing, *(worker.pipe for worker in preforked)):
                os.close(pipe)
            _await_work(reading)
        os.close(reading)
        preforked.append(PreforkedWorker(pid, writing))
    try:
        yield preforked
    finally:
        dismiss(preforked)


def dismiss(preforked: list[PreforkedWorker]) -> None:
    while preforked:
        preforked.pop().dismiss()


def _await_work(reading: int) -> NoReturn:
    os.setsid()  # As a started worker has a session of its own: the launcher decides which signals reach it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(reading) as pipe:
        message = pipe.read()
    if not message:
        os._exit(0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.exit(work(*json.loads(message)))
