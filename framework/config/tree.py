"""The config while it is being composed: values, where each came from, and the replace-or-merge rule."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from framework.errors import ConfigError, SettingError

COMPONENTS = ("dataset", "model", "optimizer", "scheduler", "update_rule", "backend", "launcher")
COMPONENT_MAPS = ("losses", "metrics", "callbacks", "loggers", "optimizers", "batch_transforms", "rewards")
COMMAND_LINE = "command line"  # As the origin of a value.

_SECTIONS = ("parameter_groups", "training", "checkpoint", "generation", "prediction", "distributed", "env", "hydra")
_ALIAS = re.compile(r"\$\{(\w[\w.]*)\}")

KeyPath = tuple[Any, ...]


def is_component(value: object) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def error_at(origins: Mapping[str, str], key: str, message: str) -> ConfigError:
    """An error that names the key, and the file and line that set it or its nearest parent."""
    known = key
    while known and known not in origins:
        known = known.rpartition(".")[0]
    return ConfigError(f"{origins[known]}: {key}: {message}")


@contextmanager
def locating_settings(origins: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise error_at(origins, error.key, error.message) from error.__cause__


def with_text_replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: with_text_replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [with_text_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


class Replaced(NamedTuple):
    """A component as it was when another took its place."""

    path: KeyPath
    values: dict[str, Any]
    origins: dict[str, str]

    def at(self, path: KeyPath) -> dict[str, Any]:
        """The mapping that it had at this path, or an empty one."""
        node: Any = self.values
        for key in path[len(self.path) :]:
            node = node.get(key) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else {}


class Tree:
    def __init__(self, source: str) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {"": source}
        self.replaced: list[Replaced] = []

    def copy(self) -> "Tree":
        other = Tree("")
        other.values, other.origins = copy.deepcopy(self.values), dict(self.origins)
        return other

    def get(self, path: KeyPath) -> Any:
        node: Any = self.values
        for key in path:
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def merge(self, path: KeyPath, value: Any, origin: Callable[[KeyPath], str]) -> None:
        """A mapping merges into what is there, unless it has a `_target_`. Anything else replaces it."""
        if not path:
            for key, item in value.items():
                self.merge((key,), item, origin)
            return
        parent, key = self._parent(path, origin)
        existing = parent[key] if isinstance(parent, list) else parent.get(key)
        if value is None and len(path) == 1 and isinstance(existing, dict) and key in _SECTIONS:
            return  # A heading with every line under it commented out.
        if isinstance(value, str) and value == "???" and dotted(path) in self.origins:
            return  # As in OmegaConf. One of Lockstep's defaults does not count as a value.
        if value is None and len(path) == 1 and key in COMPONENT_MAPS:
            value = dict.fromkeys(existing or {})
        if isinstance(value, Mapping) and isinstance(existing, str) and (alias := _ALIAS.fullmatch(existing)):
            existing = parent[key] = copy.deepcopy(self.get(tuple(alias[1].split("."))))
        if not (isinstance(value, Mapping) and isinstance(existing, dict)) or is_component(value):
            if is_component(value):
                self.note_replaced(path)
            self.remove_origins(path)
            parent[key] = {} if isinstance(value, Mapping) else copy.deepcopy(value)  # An override may edit a list.
            self.origins[dotted(path)] = origin(path)
        if isinstance(value, Mapping):
            for name, item in value.items():
                self.merge((*path, name), item, origin)

    def clear(self, path: KeyPath, origin: str) -> None:
        """Empty a component, for a group choice to fill."""
        parent, key = self._parent(path, lambda _: origin)
        self.note_replaced(path)
        self.remove_origins(path)
        parent[key] = {}
        self.origins[dotted(path)] = origin

    def note_replaced(self, path: KeyPath) -> None:
        if isinstance(values := self.get(path), dict) and values:
            self.replaced.append(Replaced(path, copy.deepcopy(values), dict(self.origins)))

    def delete(self, path: KeyPath, origin: str) -> None:
        parent, key = self._parent(path, lambda _: origin)
        if isinstance(parent, dict) and key not in parent:
            raise ConfigError(f"{origin}: {dotted(path)}: is not set, so it cannot be removed.")
        is_argument = path[0] in COMPONENTS + COMPONENT_MAPS and len(path) > 1 + (path[0] in COMPONENT_MAPS)
        if is_argument or path[0] not in (*COMPONENTS, *COMPONENT_MAPS, *_SECTIONS):
            del parent[key]  # For an argument, the constructor's default then applies.
        else:
            self.merge(path, None, lambda _: origin)  # Kept as null, or a saved config would get the default back.

    def remove_origins(self, path: KeyPath) -> None:
        if isinstance(self.get(path), dict | list) or any(str(key).isdigit() for key in path):
            prefix = dotted(path) + "."
            self.origins = {key: place for key, place in self.origins.items() if not key.startswith(prefix)}

    def _parent(self, path: KeyPath, origin: Callable[[KeyPath], str]) -> tuple[Any, Any]:
        node: Any = self.values
        for depth, key in enumerate(path, start=1):
            if isinstance(node, list) and str(key).isdigit() and int(key) < len(node):
                key = int(key)
            elif not isinstance(node, dict):
                above = dotted(path[: depth - 1])
                raise ConfigError(f"{origin(path)}: {dotted(path)}: {above} is {node!r:.60}, which has no '{key}'.")
            if depth == len(path):
                return node, key
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
                self.origins[dotted(path[:depth])] = origin(path)
            node = node[key]
        raise AssertionError("an empty path has no parent")
