"""The files and folders that composing reads, each read once. A sweep's trials share them."""

import functools
from pathlib import Path

from framework.config import projects
from framework.config.yaml_file import read_yaml


class Sources:
    def __init__(self) -> None:
        self.read = functools.cache(read_yaml)
        self._standing_roots = projects.search_path([])
        self._options = functools.cache(projects.group_options)
        self._find = functools.cache(projects.find_experiment)
        self.project_of = functools.cache(projects.project_of)

    def roots(self, user_projects: list[Path]) -> tuple[Path, ...]:
        return (*(project / "configs" for project in user_projects), *self._standing_roots)

    def group_options(self, group: str, user_projects: list[Path]) -> dict[str, Path]:
        return self._options(group, self.roots(user_projects))

    def find_experiment(self, name: str, user_projects: list[Path]) -> Path:
        return self._find(name, self.roots(user_projects))
