"""The code blocks of the docs, and which test runs each command."""

import re
import shlex
from pathlib import Path

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted(ROOT.glob("projects/*/README.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [line for language, text in blocks(page) if language == "bash" for line in text.splitlines()]


def runner_of(line, page):
    program = line.split()[0]
    if line.startswith(("make train", "pip install")):
        return "install"
    if line.startswith(("make gpu-wheels", "make test-gpu")):
        return "gpu"
    if page.name in ("tutorial-ship.md", "tutorial-chat.md", "own-task.md"):
        return "tutorial"
    if program == "make":
        return "ci"
    if page.name == "engines.md" or "engines.py" in line or "horovod" in line:
        return "engine"
    if (
        page.name in ("clusters.md", "large-models.md", "multi-gpu.md")
        or line.startswith(("python tools/", "lockstep verify"))
        or "--wait" in line
    ):
        return "cluster"
    return "in process"


def shortened(line):
    """A command's words. A training run ends after two updates; a saved config already says so."""
    words = shlex.split(line, comments=True)
    trains = any(word.startswith(("config=", "task=")) and not word.endswith("config.yaml") for word in words)
    return words + ["training.max_updates=2"] * (trains and "--cfg" not in words)


def write_if_file(text):
    """A block whose first line is a comment with a path is that file."""
    if named := re.match(r"# (\S+\.(?:py|yaml))\n", text):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(text)
    return bool(named)
