"""Overrides in Hydra's grammar, from the command line or from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from framework.config.tree import KeyPath, is_component
from framework.config.yaml_file import MAX_DEPTH
from framework.errors import ConfigError

Overrides = Sequence["str | Override"] | Mapping[str, Any]


@dataclass(frozen=True)
class Override:
    path: KeyPath
    value: Any
    group: str | None = None  # Set where the spelling can only mean a group choice: `model/encoder=...`.
    deletes: bool = False

    @property
    def replaces(self) -> bool:
        return self.group is not None or len(self.path) == 1 or is_component(self.value)


def parse_overrides(overrides: Overrides) -> list[Override]:
    """In the order to apply them: what replaces a component comes before what changes its arguments."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides is a list or a dict, not one string. Pass {overrides.split()!r}.")
    if isinstance(overrides, Mapping):
        parsed = [Override(tuple(key.split(".")), plain(value)) for key, value in overrides.items()]
    else:
        parsed = [item if isinstance(item, Override) else parse_override(item) for item in overrides]
    parsed = [
        Override(item.path[:-1], {"_target_": item.value}) if item.path[-1] == "_target_" else item for item in parsed
    ]
    return sorted(parsed, key=lambda item: len(item.path) if item.replaces else MAX_DEPTH)


def plain(value: Any) -> Any:
    """A value from Python, as a YAML file would hold it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # A NumPy number or array.
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_override(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise ConfigError(f"command line: '{text}' is not of the form key=value. Put no spaces around '='.")
    refuse_deep_nesting(key, value)
    try:
        parsed = OverridesParser.create().parse_override(text)
    except HydraException:
        # Hydra's grammar wants quotes around 'données' or 'a(1)', which the shell has removed by now.
        if key.replace(".", "_").lstrip("+").isidentifier() and not set(value) & set("[]{}'\","):
            return Override(tuple(key.lstrip("+").split(".")), value)
        raise ConfigError(
            f"command line: cannot read '{text[:200]}'. Check its brackets, or quote it as text: \"{key}='...'\"."
        ) from None
    if parsed.is_sweep_override():
        raise ConfigError(
            f"command line: {key}: '{value}' is several values, and a run takes one. For a sweep, add -m. "
            f"Write a list as [a,b], text with a comma as \"{key}='a,b'\", and a decimal with a point."
        )
    name = parsed.key_or_group
    if "/" in name or parsed.package:
        return Override(tuple((parsed.package or name.replace("/", ".")).split(".")), parsed.value(), group=name)
    return Override(tuple(name.split(".")), parsed.value(), deletes=parsed.is_delete())


def refuse_deep_nesting(key: str, value: str) -> None:
    if key.count(".") >= MAX_DEPTH or _bracket_depth(value) >= MAX_DEPTH:
        raise ConfigError(f"command line: {key[:60]}: a config may nest {MAX_DEPTH} levels at most.")


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest
