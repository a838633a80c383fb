"""The names of files that are being written, and the removal of those that a killed writer left.

A name says which process writes the file. File locks would not do: on many clusters they hold only within one node.
"""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

_NAME = re.compile(r"\..*\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_AFTER = 24 * 3600  # Seconds without a write. Another machine's processes cannot be seen from here.
_MANY_ENTRIES = 1000
_large_folders: set[Path] = set()  # Listed once, or else filling one would take the square of its size.


def partial_beside(path: Path) -> Path:
    """A hidden name that nothing has. It is cut, since a file's name may have only 255 bytes."""
    return path.with_name(f".{path.name[:48]}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def clear_remains(folder: Path) -> None:
    if folder in _large_folders:
        return
    with suppress(OSError):
        names = os.listdir(folder)
        if len(names) > _MANY_ENTRIES:
            _large_folders.add(folder)
        for name in names:
            if (match := _NAME.fullmatch(name)) and _is_abandoned(folder / name, match[1], int(match[2])):
                remove(folder / name)


def remove(path: Path) -> None:
    """A file or a folder, as far as the disk allows."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _is_abandoned(path: Path, machine: str, pid: int) -> bool:
    try:
        if machine == _machine():
            return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
        return time.time() - path.lstat().st_mtime > _ABANDONED_AFTER
    except psutil.NoSuchProcess:
        return True
    except (OSError, psutil.Error):
        return False


def _machine() -> str:
    """Tells apart the places in which a pid has one meaning. Containers may share a host name and no pids."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"
