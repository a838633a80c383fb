"""What rank 0 tells of a run: metrics.jsonl, speed.jsonl, pictures, the loggers, the status file and the screen."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from PIL.Image import Image

from framework.contracts import implements
from framework.evaluation.diagnostics import Diagnostics
from framework.run_folder.history import History
from framework.run_folder.pictures import drop_pictures_after, store_pictures
from framework.run_folder.status import StatusWriter
from framework.training.display import Display
from framework.training.state import Progress
from framework.utils.console import FILE_ONLY, log
from framework.utils.files import RunFolder

_SECONDS_BETWEEN_SPEED_LINES = 1.0  # A tiny model makes hundreds of training lines a second.


class Reporter:
    """What every rank but the first has: it tells nothing."""

    def note_update(self) -> None:
        pass

    def note_data_wait(self, share: float) -> None:
        pass

    def note_speed(self, figures: Mapping[str, float]) -> None:
        pass

    def preview(self, values: Mapping[str, Any]) -> None:
        """Training values so far, between two lines. They are for the screen alone."""

    def log(self, update: int, split: str, values: Mapping[str, Any], quiet: bool = False) -> None:
        pass

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        pass

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        pass

    def show(self, update: int, split: str, diagnostics: Diagnostics) -> None:
        pass

    def close(self) -> None:
        pass


class RankZeroReporter(Reporter):
    def __init__(
        self, folder: RunFolder, status: StatusWriter, progress: Progress, total: int | None, display: Display
    ) -> None:
        self._folder, self._status, self._progress, self._total = folder, status, progress, total
        self._history, self._speeds = History(folder.metrics, progress.update), History(folder.speed, progress.update)
        drop_pictures_after(folder, progress.update)
        self._display, self._loggers = display, list[Any]()
        self._closing = ExitStack()  # One logger's failure leaves no other open.
        self._began, self._first_update = time.monotonic(), progress.update
        self._figures: Mapping[str, float] = {}
        self._speed_logged_at, self._has_named_pictures = -math.inf, False
        display.update, display.epoch = progress.update, progress.last_epoch
        status.note_progress(progress.update, total, None)
        self._closing.callback(display.close)
        display.start()

    def add_logger(self, logger: Any, closing: ExitStack | None = None) -> None:
        """With `closing`, it stays open beyond this reporter."""
        self._loggers.append(logger)
        (closing or self._closing).callback(logger.close)

    def note_update(self) -> None:
        display, now = self._display, time.monotonic()
        display.update, display.epoch = self._progress.update, self._progress.last_epoch
        timed = display.update - self._first_update - 1  # The first update starts loader workers, and may compile.
        if not timed:
            self._began = now
        elif self._total:
            display.seconds_left = (now - self._began) / timed * (self._total - display.update)
        self._status.note_progress(display.update, self._total, display.seconds_left)

    def note_data_wait(self, share: float) -> None:
        self._display.note_data_wait(share)

    def note_speed(self, figures: Mapping[str, float]) -> None:
        self._figures = figures
        self._display.note_speed(figures)

    def preview(self, values: Mapping[str, Any]) -> None:
        self._display.training_line(values, is_extra=True)

    def log(self, update: int, split: str, values: Mapping[str, Any], quiet: bool = False) -> None:
        if not self._history.add(update, split, values):
            return
        for logger in self._loggers:
            logger.log(update, split, values)
        if split == "train":
            self._log_speed(update)
            self._display.training_line(values, is_extra=False)
        else:
            self._display.evaluation_line(split, values, quiet)

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        self._store(update, split, pictures)
        for logger in self._loggers_with("log_pictures"):
            logger.log_pictures(update, split, pictures)

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        for own in texts:
            if "reward" in own:
                written = f"{own['prompt']!r:.200} -> {own['text']!r:.2000}"
                log.info(f"Update {update}, {split}, reward {own['reward']:.4g}: {written}", extra=FILE_ONLY)
        for logger in self._loggers_with("log_texts") if texts else ():
            logger.log_texts(update, split, texts)

    def show(self, update: int, split: str, diagnostics: Diagnostics) -> None:
        self._store(update, split, diagnostics.pictures)
        if loggers := self._loggers_with("log_pictures"):
            drawn = diagnostics.draw() | diagnostics.pictures
            for logger in loggers:
                logger.log_pictures(update, split, drawn)
        self.log_texts(update, split, [text for own in diagnostics.texts.values() for text in own])

    def close(self) -> None:
        self._closing.close()

    def _log_speed(self, update: int) -> None:
        now = time.monotonic()
        is_due = update == self._total or now - self._speed_logged_at >= _SECONDS_BETWEEN_SPEED_LINES
        if is_due and self._figures and self._speeds.add(update, "speed", self._figures):
            self._speed_logged_at = now
            for logger in self._loggers_with("log_speed"):
                logger.log_speed(update, self._figures)

    def _store(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        store_pictures(self._folder, update, split, pictures)
        if pictures and not self._has_named_pictures:
            self._has_named_pictures = True
            log.info(f"Pictures are in {self._folder.pictures}")

    def _loggers_with(self, method: str) -> list[Any]:
        return [logger for logger in self._loggers if implements(logger, method)]
