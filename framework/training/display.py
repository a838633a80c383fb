"""A training run on the screen: a line now and then, and in a terminal a progress bar below them."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from framework.run_folder.result import describe, describe_speed
from framework.utils.activity import current_activity, doing
from framework.utils.console import FILE_ONLY, SCREEN_ONLY, duration, log

_SECONDS_BETWEEN_EXTRA_LINES = 4.0
_SECONDS_BETWEEN_LINES_ABOVE_BAR = 30.0


class Display:
    def __init__(self, total_updates: int | None, total_epochs: int | None, quiet: bool) -> None:
        self._total_updates, self._total_epochs, self._quiet = total_updates, total_epochs, quiet
        self.update, self.epoch = 0, 0
        self.seconds_left: float | None = None
        self._values: dict[str, Any] = {}  # The latest of each name, so that the bar keeps its layout.
        self._speed = self._data_wait = ""
        self._withheld = ""  # The latest training line, if it has not been printed. It precedes the next evaluation's.
        self._printed_at, self._printed_update = -math.inf, -1
        self._has_bar, self._closing = False, ExitStack()

    def start(self) -> None:
        self._training = self._closing.enter_context(doing("training"))
        self._training.detail = lambda: f"update {self.update + 1:,}"
        console = Console()
        self._has_bar = self._training.on_screen = console.is_interactive and not self._quiet
        if self._has_bar:
            self._closing.enter_context(Live(console=console, get_renderable=self._bar, transient=True))

    def close(self) -> None:
        self._closing.close()

    def note_speed(self, figures: Mapping[str, float]) -> None:
        self._speed = describe_speed(figures)

    def note_data_wait(self, share: float) -> None:
        self._data_wait = f"data {share:.0%}"

    def training_line(self, values: Mapping[str, Any], is_extra: bool) -> None:
        """An extra line comes between those of `training.log_interval`, so that no loss is long in coming."""
        self._values = self._values | dict(values)
        line = _joined(self._position(), "train", describe(values), self._speed, self._data_wait, self._time_left())
        if not is_extra:
            log.info(line, extra=FILE_ONLY)
        self._withheld = "" if self.update == self._printed_update else line
        pause = _SECONDS_BETWEEN_EXTRA_LINES if is_extra else 0.0
        if time.monotonic() - self._printed_at >= (_SECONDS_BETWEEN_LINES_ABOVE_BAR if self._has_bar else pause):
            self._print_withheld()

    def evaluation_line(self, split: str, values: Mapping[str, Any], quiet: bool) -> None:
        self._print_withheld()
        shown = describe({name: value for name, value in values.items() if name != "num_samples"})
        log.info(_joined(self._position(), f"{split:5}", shown), extra=FILE_ONLY if quiet else None)

    def _print_withheld(self) -> None:
        if self._withheld:
            log.info(self._withheld, extra=SCREEN_ONLY)
            self._withheld, self._printed_at, self._printed_update = "", time.monotonic(), self.update

    def _bar(self) -> Group:
        """Rich's own thread calls this a few times a second, so an update costs the display nothing."""
        activity, step = current_activity(), ""
        if activity and activity is not self._training:
            step = f"{activity} ({duration(time.monotonic() - activity.began)})"
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._total_updates, self.update, width=20)
        row.add_row(Text(self._position(), no_wrap=True), bar, Text(step or self._time_left(), "cyan"))
        return Group(row, Text(describe(self._values), "bold"), Text(_joined(self._speed, self._data_wait), "dim"))

    def _position(self) -> str:
        return f"{self._updates()}  epoch {_out_of(self.epoch + 1, self._total_epochs)}"

    def _updates(self) -> str:
        return f"update {_out_of(self.update, self._total_updates)}"

    def _time_left(self) -> str:
        return "" if self.seconds_left is None else f"{duration(self.seconds_left)} left"


def _out_of(count: int, total: int | None) -> str:
    return f"{count:>{len(f'{total:,}')},}/{total:,}" if total else f"{count:,}"


def _joined(*parts: str) -> str:
    return "  ".join(filter(None, parts))
