"""`lockstep list`"""

import argparse
from itertools import takewhile
from pathlib import Path

from framework.config import projects
from framework.errors import ConfigError


def run(options: argparse.Namespace) -> None:
    named = [Path(word.removeprefix("env.user_dir=")).expanduser().resolve() for word in options.projects]
    for folder in named:
        if not (folder / "configs").is_dir():
            raise ConfigError(f"{folder} is not a project: it has no configs/ folder.")
    roots = projects.search_path(named)
    _show_tasks(projects.group_options(projects.TASK_GROUP, roots))
    _show("Experiments (config=NAME)", projects.group_options("", roots))
    groups = {folder.relative_to(root).as_posix() for root in roots for folder in root.rglob("*") if folder.is_dir()}
    for group in sorted(groups - {projects.TASK_GROUP}):
        _show(f"{group}=", projects.group_options(group, roots))
    # A bare config=NAME cannot reach these from here.
    nearby = [
        file
        for configs in sorted(Path().glob("*/configs"))
        if configs.resolve() not in roots
        for file in projects.yaml_files(configs).values()
    ]
    _show("In this folder (config=PATH)", {str(file): file for file in nearby})


def _show(heading: str, files: dict[str, Path]) -> None:
    if files:
        print(heading)
        for name, file in sorted(files.items()):
            print(f"  {name:15} {description_of(file)}".rstrip())


def _show_tasks(files: dict[str, Path]) -> None:
    print("Tasks")
    for name, file in sorted(files.items()):
        command = next((line for line in _header(file) if line.startswith("train ")), f"train task={name}")
        print(f"  {command}\n      {description_of(file)}".rstrip())


def description_of(file: Path) -> str:
    return next((line for line in _header(file) if not line.startswith(("train ", "@package"))), "")


def _header(file: Path) -> list[str]:
    """Return the comments at the top of a file: the command that launches it, and what it does."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines)]
