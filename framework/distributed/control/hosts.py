"""Ranks that were told to meet on loopback wait for ever if they are on several machines. The shared disk shows it."""

import os
import socket
from contextlib import suppress
from pathlib import Path


class HostCheck:
    """Each machine keeps touching a file of its own. Another's counts once it changes, since it may be left over."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, folder / socket.gethostname()
        self._before = self._others()
        self._found = False

    def other_host(self) -> str | None:
        changed = sorted(self._others().items() - self._before.items())
        with suppress(OSError):  # After the look, so that the other sees a change too.
            self._folder.mkdir(parents=True, exist_ok=True)
            self._own.touch()
        self._found |= bool(changed)
        return changed[0][0] if changed else None

    def close(self) -> None:
        if not self._found:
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
