"""What a start of a run records about itself: command, package versions and git commit."""

import platform
import socket
import subprocess
from pathlib import Path
from typing import Any

from framework.config.resolved import Config
from framework.config.tree import as_list
from framework.run_folder.status import now
from framework.utils import packages


def describe_start(config: Config, world_size: int) -> dict[str, Any]:
    code = Path([*as_list(config.settings.env.user_dir), str(config.settings.env.work_dir)][0])
    return {
        "time": now(),
        "command": config.command,
        "host": socket.gethostname(),
        "world_size": world_size,
        "git": _git_state(code),
        "python": platform.python_version(),
        "packages": packages.versions(),
    }


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode(errors="replace")

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
