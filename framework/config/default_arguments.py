"""The arguments of shipped components that a config leaves to their defaults.

A run stores them, so that a later release may change a default and the run stays as it was. They are kept apart from
the settings, by dotted key, since the dataset and pretrained checkpoints fill in only arguments that are not set.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from framework.config.run_hash import canonical, flatten, is_runtime_setting
from framework.config.signatures import Signature, locate
from framework.config.specs import public_path
from framework.config.tree import is_component
from framework.public import PUBLIC

# Lockstep fills these in itself, from settings that a run stores elsewhere or that decide nothing.
_INJECTED = ("data_dir", "model_needs", "shard_cache_gb", "total_updates")
_UNSET = object()


def left_out(
    values: Any, given: Collection[str] = (), defaults_of: Callable[[str], Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """The default of each argument that the components in `values` leave out, except the names in `given`."""
    lookup = defaults_of or _defaults_of
    found: dict[str, Any] = {}
    for key, spec in components_in(values):
        defaults = lookup(str(spec["_target_"]))
        for name in list(defaults):
            if name in spec or name in given or name in _INJECTED or _is_positional(name, spec):
                continue
            found |= flatten({f"{key}.{name}": defaults[name]})
            found |= left_out({f"{key}.{name}": defaults[name]}, given, lookup)  # A default that is a component.
    return found


def with_changed_defaults(values: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with those of a run's stored defaults that are no longer the defaults."""
    today = left_out(values) if stored else {}
    changed = {key: value for key, value in stored.items() if canonical(today.get(key, _UNSET)) != canonical(value)}
    targets = {f"{key.rpartition('.')[0]}._target_" for key in changed}
    known = today | dict(stored)  # A new run may settle an argument of a default component before it stores the rest.
    return with_values(values, {key: value for key, value in known.items() if key in changed or key in targets})


def components_in(values: Any, key: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each component that decides the result, at any depth, with its dotted key."""
    if is_runtime_setting(key):
        return
    if is_component(values):
        yield key, values
        if not values.get("_recursive_", True):
            return
    for name, item in _children(values):
        yield from components_in(item, f"{key}.{name}" if key else str(name))


def with_values(values: dict[str, Any], by_key: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested `values`, with each dotted key set."""
    values = copy.deepcopy(values)
    for key, value in by_key.items():
        holder, rest = locate_key(values, key)
        *missing, name = [rest] if isinstance(holder, list) or rest in holder else rest.split(".")
        for part in missing:
            holder[part] = {}
            holder = holder[part]
        holder[next((own for own, _ in _children(holder) if str(own) == name), name)] = value
    return values


def locate_key(values: Any, key: str) -> tuple[Any, str]:
    """The innermost map or list on the way to a dotted key, and the rest of the key. A name may hold dots itself."""
    for name, item in _children(values):
        if isinstance(item, dict | list) and key.startswith(f"{name}."):
            return locate_key(item, key.removeprefix(f"{name}."))
    return values, key


def _children(values: Any) -> list[tuple[Any, Any]]:
    if isinstance(values, Mapping):
        return list(values.items())
    return list(enumerate(values)) if isinstance(values, list) else []


def _is_positional(name: str, spec: Mapping[str, Any]) -> bool:
    if not spec.get("_args_") or not _is_shipped(spec["_target_"]):
        return False
    return name in list(Signature(locate(spec["_target_"])).named)[: len(spec["_args_"])]


def _is_shipped(target: str) -> bool:
    module, _, name = target.rpartition(".")
    return name in PUBLIC.get(module, ())


@functools.cache
def _fields_of(kind: Any) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}


def _defaults_of(target: str) -> dict[str, Any]:
    """Return the default arguments of a shipped component, as far as YAML can hold them."""
    if not _is_shipped(target):
        return {}
    kind, defaults = locate(target), {}
    for name, parameter in Signature(kind).named.items():
        value = parameter.default
        factory = getattr(_fields_of(kind).get(name), "default_factory", dataclasses.MISSING)
        if isinstance(factory, type) and _is_shipped(public_path(factory)):
            value = {"_target_": public_path(factory)}
        elif factory is not dataclasses.MISSING:
            value = factory()
        if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
            defaults[name] = list(value) if isinstance(value, tuple) else value
    return defaults
