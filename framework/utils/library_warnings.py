"""Warnings of libraries and of the user's code, which each rank and each loader worker would print again."""

import logging
import mmap
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from framework.utils.console import FILE_ONLY, log

_SLOTS = 1 << 20


@contextmanager
def warning_once(on_screen: bool) -> Iterator[None]:
    """Write each text to the rank's log once and, if `on_screen`, let it be shown that once."""
    show_warning, make_record = warnings.showwarning, logging.getLogRecordFactory()
    seen = mmap.mmap(-1, _SLOTS)  # A flag for each checksum, in memory that forked loader workers share.

    def is_shown(text: str) -> bool:
        slot = zlib.crc32(text.encode(errors="replace")) % _SLOTS
        if seen[slot]:
            return False
        seen[slot] = 1
        log.info(text, extra=FILE_ONLY)
        return on_screen

    def show_once(
        message: Any, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        if is_shown(f"{filename}:{lineno}: {category.__name__}: {message}"):
            show_warning(message, category, filename, lineno, file, line)

    def record_once(*arguments: Any, **named: Any) -> logging.LogRecord:
        """A library makes its own handlers when it is imported, so there is none yet to give a filter."""
        record = make_record(*arguments, **named)
        with suppress(TypeError, ValueError):  # The handler reports arguments that do not fit the message.
            is_foreign_warning = record.levelno == logging.WARNING and record.name != log.name
            if is_foreign_warning and not is_shown(f"{record.name}: {record.getMessage()}"):
                record.levelno = logging.NOTSET - 1  # No handler takes it.
        return record

    warnings.showwarning = show_once
    logging.setLogRecordFactory(record_once)
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.setLogRecordFactory(make_record)
