"""Overrides in Hydra's grammar, from the command line or from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from framework.config.schema import Settings
from framework.config.tree import KeyPath, is_component
from framework.config.yaml_file import MAX_DEPTH
from framework.errors import ConfigError


@dataclass(frozen=True)
class Override:
    key: str  # As it is typed: optimizer.lr, model/encoder, or encoder@model.left.
    value: Any
    prefix: str = ""  # +, ++ or ~
    text: str | None = field(default=None, repr=False, compare=False)
    keeps_arguments: bool = False  # It was typed as KEY._target_=..., which changes the class alone.

    @classmethod
    def of(cls, key: str, value: Any) -> "Override":
        name = key.lstrip("+~")
        return cls(name, plain(value), key.removesuffix(name))

    @property
    def name(self) -> str:
        return self.key.partition("@")[0]

    @property
    def group(self) -> str | None:
        """Return the config group, if the spelling can only mean a choice from one."""
        return self.name if set(self.key) & set("/@") and "." not in self.name.partition("/")[0] else None

    @property
    def path(self) -> KeyPath:
        key = (self.key.partition("@")[2] or self.name.replace("/", ".")) if self.group else self.key
        return tuple(key.split("."))

    @property
    def line(self) -> str:
        return self.text or f"{self.prefix}{self.key}={self.value}"


Overrides = Sequence[str | Override] | Mapping[str, Any]


def parse_overrides(overrides: Overrides) -> list[Override]:
    if isinstance(overrides, str):
        raise ConfigError(f"overrides is a list or a dict, not one string. Pass {overrides.split()!r}.")
    if isinstance(overrides, Mapping):
        return [Override.of(key, value) for key, value in overrides.items()]
    return [item if isinstance(item, Override) else parse_override(item) for item in overrides]


def in_order(overrides: list[Override], chooses: Callable[[Override], bool]) -> list[Override]:
    """Sort the overrides of `config=`, so that replacing a component comes before changing its arguments."""

    def as_component(item: Override) -> Override:
        if item.path[-1] != "_target_" or len(item.path) == 1 or item.prefix == "~":
            return item
        key = item.key.removesuffix("._target_")
        return replace(item, key=key, value={"_target_": item.value}, keeps_arguments=True)

    def turn(item: Override) -> int:
        replaces = chooses(item) or is_component(item.value) or item.key in Settings.model_fields
        return len(item.path) if replaces else MAX_DEPTH

    return sorted(map(as_component, overrides), key=turn)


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
            return replace(Override.of(key, value), text=text)
        raise ConfigError(
            f"command line: cannot read '{text[:200]}'. Check its brackets, or quote it as text: \"{key}='...'\"."
        ) from None
    if parsed.is_sweep_override():
        raise ConfigError(
            f"command line: {key}: '{value}' is several values, and a run takes one. For a sweep, add -m. "
            f"Write a list as [a,b], text with a comma as \"{key}='a,b'\", and a decimal with a point."
        )
    return replace(Override.of(parsed.get_key_element(), parsed.value()), text=text)


def refuse_deep_nesting(key: str, value: str) -> None:
    if key.count(".") >= MAX_DEPTH or _bracket_depth(value) >= MAX_DEPTH:
        raise ConfigError(f"command line: {key[:60]}: a config may nest {MAX_DEPTH} levels at most.")


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest
