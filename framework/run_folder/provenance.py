"""What a start of a run records about itself: its command, its code, package versions and machine."""

import functools
import hashlib
import platform
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import framework
from framework.config.resolved import Config
from framework.config.tree import as_list
from framework.run_folder.status import now
from framework.utils import packages
from framework.utils.files import RunFolder, read_json, write_json


def describe_start(config: Config, world_size: int) -> dict[str, Any]:
    code = Path([*as_list(config.settings.env.user_dir), str(config.settings.env.work_dir)][0])
    return {
        "time": now(),
        "command": config.command,
        "host": socket.gethostname(),
        "world_size": world_size,
        "git": _git_state(code),
        "lockstep_source": _source_checksum(),
        "python": platform.python_version(),
        "packages": packages.versions(),
    }


def add_to_start(folder: RunFolder, facts: Mapping[str, Any]) -> None:
    """Record what the latest start knows only once it has built its model."""
    record = read_json(folder.record)
    record["starts"][-1] |= facts
    write_json(folder.record, record)


@functools.cache
def _source_checksum() -> str:
    """A checkout changes between two releases, and keeps its version number."""
    files = sorted(Path(framework.__file__).parent.rglob("*.py"))
    return _checksum(b"".join(file.read_bytes() for file in files))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode(errors="replace")

    try:
        commit, is_dirty = git("rev-parse", "HEAD").strip(), bool(git("status", "--porcelain", "-uno"))
        # Only their checksum is kept, since changes that were never committed may hold a secret.
        changes = _checksum(git("diff", "HEAD", "--no-ext-diff", "--no-textconv").encode()) if is_dirty else "none"
        return {"commit": commit, "dirty": is_dirty, "changes": changes}
    except (OSError, subprocess.SubprocessError):
        return None
