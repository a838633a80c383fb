"""Where a run's messages go: the screen, and one log file a rank."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from framework.errors import RunFailed
from framework.utils.secrets import redact, without_known

log = logging.getLogger("lockstep")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

FILE_ONLY = {"screen": False}  # Pass as `extra`.
SCREEN_ONLY = {"file": False}
EVERY_RANK = {"screen": True}


class _Screen(logging.Handler):
    last_line_time = 0.0

    def __init__(self, is_main_process: bool) -> None:
        super().__init__()
        self.addFilter(lambda record: getattr(record, "screen", is_main_process))
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if warning := record.levelno >= logging.WARNING:
            if record.getMessage() in self._warnings:
                return
            self._warnings.add(record.getMessage())
        _Screen.last_line_time = time.monotonic()
        with suppress(OSError):  # A closed terminal must not end the run before it saves.
            # The streams are looked up late, because a progress bar or a notebook replaces them.
            stream = sys.stderr if warning else sys.stdout
            message = without_known(record.getMessage())  # A sweep and SLURM keep this output in files.
            line, encoding = f"Warning: {message}" if warning else message, getattr(stream, "encoding", None) or "utf-8"
            stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # The run's next write meets the same trouble, and names it.
            super().handleError(record)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextmanager
def screen_output(is_main_process: bool) -> Iterator[None]:
    """Show messages only in the main process, in place of any outer choice."""
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_Screen(is_main_process)], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)


@contextmanager
def file_output(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda record: getattr(record, "file", True))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def show_error(error: BaseException) -> None:
    """The last lines of a failed command: the traceback if there is one, then the cause."""
    trace = error.failure.traceback if isinstance(error, RunFailed) else ""
    label = "" if isinstance(error, KeyboardInterrupt) else "Error: "
    with suppress(OSError):
        sys.stderr.write(redact(f"{trace}{label}{error}\n"))
        sys.stderr.flush()


def last_line_time() -> float:
    """When this process last wrote a message to the screen, on the clock `time.monotonic`."""
    return _Screen.last_line_time


def number(value: float, digits: int = 4) -> str:
    """Format a number for people, as `0.1235` or `16,520`. Only what is tiny or enormous gets an exponent."""
    if isinstance(value, int):
        return f"{value:,}"
    text = f"{value:.{digits}g}"
    return f"{value:,.0f}" if min(1000, 10**digits) <= abs(float(text)) < 1e15 else text


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, in text from a run's files."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def show_warnings(warnings: Iterable[str]) -> None:
    with screen_output(is_main_process=True):
        for warning in warnings:
            log.warning(warning)


def table(rows: Sequence[Sequence[object]]) -> str:
    lines = [[str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
