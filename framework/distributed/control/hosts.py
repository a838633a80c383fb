"""Ranks that were told to meet on loopback wait for ever if they are on several machines. The shared disk shows it."""

import os
import socket
from contextlib import suppress
from pathlib import Path


class HostCheck:
    """Rank 0 keeps touching a file named after its host. A rank that sees this and cannot connect answers with its own.

    A file counts only once it changes, since it may be left over.
    """

    def __init__(self, folder: Path, is_rank_zero: bool) -> None:
        self._folder, self._own, self._is_rank_zero = folder, folder / socket.gethostname(), is_rank_zero
        self._before = self._others()

    def other_host(self) -> str | None:
        changed = sorted(self._others().items() - self._before.items())
        if self._is_rank_zero or changed:
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                self._own.touch()
        return changed[0][0] if changed else None

    def close(self) -> None:
        if self._is_rank_zero:
            with suppress(OSError):
                self._own.unlink()
                self._folder.rmdir()

    def _others(self) -> dict[str, int]:
        try:
            return {
                item.name: item.stat().st_mtime_ns for item in os.scandir(self._folder) if item.name != self._own.name
            }
        except OSError:
            return {}
