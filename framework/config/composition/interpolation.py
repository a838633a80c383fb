"""Resolving a composed config, and the top-level values that exist only to be interpolated."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException, UnsupportedInterpolationType

from framework.config.composition.overrides import Override
from framework.config.run_hash import flatten
from framework.config.schema import Settings
from framework.config.tree import KeyPath, Tree, dotted, error_at
from framework.config.yaml_file import YamlFile
from framework.errors import ConfigError, suggest

MAX_EXPANSIONS, MAX_COPIED_VALUES = 20_000, 50_000
_REFERENCE = re.compile(
    r"\$\{\s*(?:(hydra:)|oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?(\.*[\w./@\[\]-]+)(?=[\s,}'\"$])"
)


def references(values: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, KeyPath]]:
    """Yield each interpolation that names a key, as its own path and that key's."""
    if isinstance(values, Mapping | list):
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from references(value, (*path, key))
    elif isinstance(values, str) and "${" in values:
        for in_hydra, key in _REFERENCE.findall(values):
            dots = len(key) - len(key.lstrip("."))
            start = ("hydra",) if in_hydra else path[:-dots] if dots else ()
            yield path, (*start, *re.findall(r"[\w/@-]+", key))


def helper_keys(values: Mapping[str, Any], files: Iterable[YamlFile]) -> set[Any]:
    """The top-level keys beyond Lockstep's own that the config reads, or that a file did before it was overridden."""
    read = {str(key[0]) for path, key in references(values) if key and key[0] != path[0]}
    read |= {str(key[0]) for file in files for _, key in references(file.content) if key}
    return {key for key in values if key not in Settings.model_fields and (key == "hydra" or str(key) in read)}


def reached(values: Mapping[str, Any], keys: Iterable[Any]) -> dict[KeyPath, str]:
    """Return all that resolving these keys reads, with its unresolved text."""
    seen: dict[KeyPath, str] = {}
    paths: list[KeyPath] = [(key,) for key in keys]
    while paths:
        if (path := paths.pop()) not in seen:
            node = _select(values, path)
            seen[path] = repr(node)
            paths += [key for _, key in references(node, path)]
    return seen


def only(values: Any, paths: list[KeyPath]) -> Any:
    if () in paths or not isinstance(values, dict):
        return values
    below = {key: [path[1:] for path in paths if path[0] == str(key)] for key in values}
    return {key: only(values[key], own) for key, own in below.items() if own}


def refuse_unread(tree: Tree, overrides: Iterable[Override], helpers: set[Any]) -> None:
    if not (typed := [item for item in overrides if item.path[0] in helpers - {"hydra"} and item.prefix != "~"]):
        return
    read = reached(tree.values, tree.values.keys() - (helpers - {"hydra"}))
    for item in typed:
        if not any(all(a == str(b) for a, b in zip(item.path, path, strict=False)) for path in read):
            near = suggest(item.key, [dotted(path) for path in read if path[0] == item.path[0]])
            raise ConfigError(f"command line: {item.key}: nothing reads it, so it would have no effect. {near}")


def refuse_explosion(tree: Tree) -> None:
    """OmegaConf resolves a key anew each time that it is read, so thirty lines can take years."""
    costs: dict[KeyPath, tuple[int, int]] = {}
    most_values = max(MAX_COPIED_VALUES, 20 * _count_values(tree.values))  # A long list may be read a few times.

    def cost(path: KeyPath) -> tuple[int, int]:
        """Count the interpolations and the values that resolving a key takes."""
        if path not in costs:
            costs[path] = 0, 0  # A cycle, which OmegaConf names.
            node = _select(tree.values, path)
            parts = [cost(key) for _, key in references(node, path)]
            expansions = len(repr(node)) // 1000 + sum(1 + own for own, _ in parts)
            costs[path] = expansions, _count_values(node) + sum(own for _, own in parts)
            if expansions > MAX_EXPANSIONS or costs[path][1] > most_values:
                message = f"its interpolations expand to over {MAX_EXPANSIONS:,} values. Write some of them out."
                raise error_at(tree.origins, dotted(path), message)
        return costs[path]

    for key in tree.values:
        try:
            cost((key,))
        except RecursionError:
            raise error_at(tree.origins, str(key), "its interpolations nest too deeply.") from None


def _count_values(node: Any) -> int:
    if isinstance(node, Mapping | list):
        return sum(map(_count_values, node.values() if isinstance(node, Mapping) else node))
    return 1


class Resolver:
    def __init__(self, tree: Tree, values: dict[str, Any]) -> None:
        self._tree = tree
        with self._explaining():
            self._root: DictConfig = OmegaConf.create(values)

    def get(self, key: str) -> Any:
        with self._explaining():
            node = self._root[key]
            return (
                OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MissingMandatoryValue as error:
            key = str(error.full_key)
            raise error_at(self._tree.origins, key, f"needs a value. Add {key}=... to the command.") from None
        except OmegaConfBaseException as error:
            problem = str(error).splitlines()[0]
            if missing := re.match("Interpolation key '(.*)' not found", problem):
                problem += ". " + suggest(missing[1], flatten(self._tree.values), shown=0)
            elif isinstance(error, UnsupportedInterpolationType):
                problem += ". Name the module that registers it, as in hydra.searchpath=[pkg://my_project.resolvers]."
            raise error_at(self._tree.origins, str(error.full_key), problem) from None


@contextmanager
def hydras_resolvers() -> Iterator[None]:
    """Provide resolvers such as ${now:%F}. Hydra's own ${hydra:...} would read the calling program's global."""
    setup_globals()
    OmegaConf.register_new_resolver("hydra", _read_hydra, replace=True)
    try:
        yield
    finally:
        setup_globals()


def _read_hydra(key: str, *, _root_: DictConfig) -> Any:
    return OmegaConf.select(_root_, f"hydra.{key}", throw_on_missing=True)


def _select(values: Any, path: KeyPath) -> Any:
    """Stops at an interpolation on the way, which is then what is read."""
    for key in path:
        if isinstance(values, Mapping):
            values = values.get(key, values.get(int(key)) if str(key).isdecimal() else None)
        elif isinstance(values, list):
            values = values[int(key)] if str(key).isdecimal() and int(key) < len(values) else None
    return values
