"""What a start of a run records about itself: command, package versions and git commit."""

import importlib.metadata
import platform
import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.config.resolved import Config
from framework.config.tree import as_list
from framework.records.status import now


def describe_start(config: Config, world_size: int) -> dict[str, Any]:
    code = Path([*as_list(config.settings.env.user_dir), str(config.settings.env.work_dir)][0])
    return {
        "time": now(),
        "command": config.command,
        "host": socket.gethostname(),
        "world_size": world_size,
        "git": _git_state(code),
        "python": platform.python_version(),
        "packages": dict(sorted(_packages())),
    }


def _packages() -> Iterator[tuple[str, str]]:
    """Only two header lines are read: parsing each package's whole description would add a second to every start."""
    for package in importlib.metadata.distributions():
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{field}: (.*)", text, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            yield name[1], version[1]


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode(errors="replace")

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
