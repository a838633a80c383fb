"""`lockstep list`"""

import argparse
from pathlib import Path

from framework.config import projects
from framework.errors import ConfigError


def run(options: argparse.Namespace) -> None:
    named = [Path(word.removeprefix("env.user_dir=")).expanduser().resolve() for word in options.projects]
    for folder in named:
        if not (folder / "configs").is_dir():
            raise ConfigError(f"{folder} is not a project: it has no configs/ folder.")
    roots = projects.search_path(named)
    _show("Experiments (config=NAME)", projects.group_options("", roots))
    groups = {folder.relative_to(root).as_posix() for root in roots for folder in root.rglob("*") if folder.is_dir()}
    for group in sorted(groups):
        _show(f"{group}=", projects.group_options(group, roots))
    # Those that a bare config=NAME cannot reach from here.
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
            print(f"  {name:15} {_first_comment(file)}".rstrip())


def _first_comment(file: Path) -> str:
    """What a file says of itself at its top, after the command that launches it."""
    for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        comment = line.lstrip("# ")
        if not line.startswith("#"):
            break
        if not comment.startswith(("train ", "@package")):
            return comment
    return ""
