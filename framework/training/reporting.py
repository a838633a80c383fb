"""What rank 0 tells of a run: metrics.jsonl, the loggers, the status file and the screen."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framework.contracts import implements
from framework.evaluation.diagnostics import Diagnostics
from framework.run_folder.history import History
from framework.run_folder.result import describe
from framework.run_folder.status import StatusWriter
from framework.utils.console import FILE_ONLY, duration, log


class Reporter:
    """What every rank but the first has: it tells nothing."""

    def note_update(self, update: int, samples: int) -> None:
        pass

    def note_data_wait(self, share: float) -> None:
        pass

    def log(self, update: int, split: str, values: Mapping[str, Any], quiet: bool = False) -> None:
        pass

    def show(self, update: int, split: str, diagnostics: Diagnostics) -> None:
        pass

    def close(self) -> None:
        pass


class RankZeroReporter(Reporter):
    def __init__(self, history: History, status: StatusWriter, update: int, total: int | None, quiet: bool) -> None:
        self._history, self._status, self._total = history, status, total
        self._loggers: list[Any] = []
        self._closing = ExitStack()  # One logger's failure leaves no other open.
        self._began, self._first_update = time.monotonic(), update
        self._window_began, self._window_samples = self._began, 0
        self._seconds_left: float | None = None
        self._loss = self._data_wait = ""
        self._shown_at = 0.0
        console = Console()
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[details]}")
        self._bar = (
            Progress(*columns, console=console, transient=True, refresh_per_second=4)
            if console.is_terminal and not quiet
            else None
        )
        if self._bar is not None:
            self._task = self._bar.add_task(self._position(update), total=total, completed=update, details="")
            self._closing.enter_context(self._bar)
        status.note_progress(update, total, None)

    def add_logger(self, logger: Any, closing: ExitStack | None = None) -> None:
        """With `closing`, it stays open beyond this reporter."""
        self._loggers.append(logger)
        (closing or self._closing).callback(logger.close)

    def note_update(self, update: int, samples: int) -> None:
        now = time.monotonic()
        self._window_samples += samples
        if self._total:
            self._seconds_left = (now - self._began) / (update - self._first_update) * (self._total - update)
        self._status.note_progress(update, self._total, self._seconds_left)
        if self._bar is not None and now - self._shown_at > 0.2:
            self._shown_at = now
            details = f"{self._loss}  {self._pace()}"
            self._bar.update(self._task, description=self._position(update), completed=update, details=details)

    def note_data_wait(self, share: float) -> None:
        self._data_wait = f"  data {share:.0%}"

    def log(self, update: int, split: str, values: Mapping[str, Any], quiet: bool = False) -> None:
        if not self._history.add(update, split, values):
            return
        for logger in self._loggers:
            logger.log(update, split, values)
        line = (
            f"{self._position(update)}  {split:5}  {describe({k: v for k, v in values.items() if k != 'num_samples'})}"
        )
        if split == "train":
            self._loss, line = f"loss {values['loss']:.4g}", f"{line}  {self._pace()}"
            self._window_began, self._window_samples = time.monotonic(), 0
        log.info(line, extra=FILE_ONLY if quiet or (split == "train" and self._bar is not None) else None)

    def show(self, update: int, split: str, diagnostics: Diagnostics) -> None:
        if loggers := [logger for logger in self._loggers if implements(logger, "log_pictures")]:
            drawn = diagnostics.draw()
            for logger in loggers:
                logger.log_pictures(update, split, drawn)
        if texts := [text for own in diagnostics.texts.values() for text in own]:
            for logger in (logger for logger in self._loggers if implements(logger, "log_texts")):
                logger.log_texts(update, split, texts)

    def close(self) -> None:
        self._closing.close()

    def _position(self, update: int) -> str:
        return f"update {update:>{len(str(self._total))}}/{self._total}" if self._total else f"update {update}"

    def _pace(self) -> str:
        speed = self._window_samples / max(time.monotonic() - self._window_began, 1e-9)
        left = "" if self._seconds_left is None else f"  {duration(self._seconds_left)} left"
        return f"{speed:,.{0 if speed >= 100 else 1}f} samples/s{self._data_wait}{left}"
