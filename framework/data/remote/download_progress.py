"""A progress bar with the interface that pooch expects; plain lines when there is no terminal."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from framework.utils.console import EVERY_RANK, log

_SECONDS_BETWEEN_LINES = 30


class DownloadProgress:
    def __init__(self, name: str) -> None:
        self.total = 0  # Set by pooch.
        self._name, self._done, self._last_line = name, 0, time.monotonic()
        console = Console()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
        self._bar = Progress(
            *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task(name, total=None)

    def __enter__(self) -> Self:
        log.info(f"Downloading {self._name}", extra=EVERY_RANK)
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, size: int) -> None:
        self._done += size
        self._bar.update(self._task, completed=self._done, total=self.total or None)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info(f"Downloading {self._name}: {self._done / 1e6:.0f} of {self.total / 1e6:.0f} MB", extra=EVERY_RANK)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        self.reset()
