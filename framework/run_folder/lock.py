"""One job at a time trains in a folder. Its lock is a file that it keeps touching, so a dead job's lock expires."""

import os
import socket
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from framework.errors import ConfigError, DataError, LockstepError
from framework.utils.console import log
from framework.utils.files import RunFolder, read_json, write_json


@dataclass(frozen=True)
class LockOwner:
    token: str
    job: str | None  # Attempts of one elastic job share it, and take over from one another at once.
    host: str
    pid: int
    started: float  # Tells this process from a later one with its pid.
    timeout: float
    path: str = ""  # This is the run folder's path on that host.
    touched: float = 0.0  # By the file server's clock.

    def is_alive(self, folder: RunFolder) -> bool:
        if _file_server_time(folder.live) - self.touched > self.timeout:
            return False
        if self.host != socket.gethostname():
            return True
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def lock_owner(folder: RunFolder) -> LockOwner | None:
    try:
        content = read_json(_path(folder))
        if content and _is_copy(folder, content):
            return None
        return replace(LockOwner(**content), touched=_path(folder).stat().st_mtime) if content else None
    except FileNotFoundError:
        return None
    except (TypeError, KeyError):
        raise DataError(f"{_path(folder)} is damaged. If no job is running, remove it.") from None


def _is_copy(folder: RunFolder, lock: dict[str, Any]) -> bool:
    """`cp -r` copies the lock too. Nodes may mount one folder at two paths, and a folder may be moved."""
    original, token = RunFolder(str(lock.get("path") or folder.root)), lock.get("token")
    with suppress(OSError, DataError):
        return read_json(_path(original)).get("token") == token and not original.live.samefile(folder.live)
    return False


def _file_server_time(folder: Path) -> float:
    """The time that a file gets if it is touched now. A machine's own clock may be minutes off it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:  # A colleague's run, whose state is only shown.
        return time.time()


def _path(folder: RunFolder) -> Path:
    return folder.live / "hold.json"


class RunLock:
    def __init__(self, folder: RunFolder, timeout: float, job: str | None) -> None:
        self._folder = folder
        self.token = uuid.uuid4().hex
        started = psutil.Process().create_time()
        self._mine = LockOwner(self.token, job, socket.gethostname(), os.getpid(), started, timeout, str(folder.root))

    def take(self) -> None:
        """Refuse if another job shows a sign of life. If it shows none, wait for its lock to expire."""
        first = self._try_to_take()
        if first and first.host != self._mine.host:
            log.info(
                f"A job on {first.host} holds the run folder. Waiting up to {first.timeout:.0f} s to see if it lives."
            )
        owner = first
        while owner:
            if owner != first:
                raise ConfigError(
                    f"{self._folder.root} is in use by a running job (pid {owner.pid} on {owner.host}).\n"
                    "Wait for it or stop it, or set env.save_dir to train elsewhere."
                )
            time.sleep(0.2)
            owner = self._try_to_take()

    def renew(self) -> None:
        """Show life. Fails if the lock expired and went to another job, whose files must not be touched."""
        owner = lock_owner(self._folder)
        if owner is None:
            raise LockstepError(f"the run folder {self._folder.root} was removed or moved while the run trained.")
        if owner.token != self.token:
            raise LockstepError(f"this job no longer holds {self._folder.root}: another job took it.")
        os.utime(_path(self._folder))

    def release(self) -> None:
        with suppress(OSError, LockstepError):
            self.renew()
            _path(self._folder).unlink()

    def _try_to_take(self) -> LockOwner | None:
        """Return the live owner that is in the way, if there is one."""
        self._folder.live.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder.live / "hold.lock"):
            owner = lock_owner(self._folder)
            if owner and owner.is_alive(self._folder) and not (owner.job and owner.job == self._mine.job):
                return owner
            write_json(_path(self._folder), asdict(self._mine))
        return None
