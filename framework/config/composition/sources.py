"""What composing reads and computes, each once. A sweep's trials share it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from framework.config import projects
from framework.config.yaml_file import read_yaml

T = TypeVar("T")


class Sources:
    def __init__(self) -> None:
        self.read = functools.cache(read_yaml)
        self.standing_roots = tuple(projects.search_path([]))
        self.group_options = functools.cache(projects.group_options)
        self.find_experiment = functools.cache(projects.find_experiment)
        self.project_of = functools.cache(projects.project_of)
        self._compositions: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compose: Callable[[], T]) -> T:
        """Hydra takes a tenth of a second, so it composes once for each choice of groups."""
        if key not in self._compositions:
            self._compositions[key] = compose()
        result: T = self._compositions[key]
        return result
