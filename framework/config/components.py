"""Checking a component's keys against its signature, and building it."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from framework.config.resolved import Config
from framework.config.schema import components_of
from framework.config.targets import BadTarget, Signature, last_frame, locate
from framework.config.tree import is_component
from framework.errors import suggest

HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
# Keys of an entry that the framework reads itself, and does not pass to the constructor.
FRAMEWORK_KEYS: dict[str, dict[str, type]] = {
    "losses": {"weight": float},
    "metrics": {"output_key": str, "target_key": str, "from_logits": bool},
    "scheduler": {"metric": str},
}


class Component:
    """One `_target_` of the config. Making it checks all that can be known without building anything."""

    def __init__(self, config: Config, key: str, spec: Mapping[str, Any] | None = None) -> None:
        reserved = FRAMEWORK_KEYS.get(key.partition(".")[0], {}) if spec is None else {}
        spec = components_of(config.settings)[key] if spec is None else spec
        self._config, self.key, self.path = config, key, spec["_target_"]
        self.target: Callable[..., Any] = self._checked("_target_", locate, self.path)
        self.signature = Signature(self.target)
        self.options = {name: self._option(name, kind, spec[name]) for name, kind in reserved.items() if name in spec}
        self._partial, self._recursive = spec.get("_partial_", False), spec.get("_recursive_", True)
        self._positional = self._nested("_args_", spec.get("_args_", []))
        self._arguments: dict[str, Any] = {}
        for name, value in spec.items():
            if name in HYDRA_KEYS or name in reserved:
                continue
            if name not in self.signature.named and not self.signature.open_ended:
                raise self._unknown(name, reserved)
            nested = self._nested(name, value)
            is_plain = not _components_in(nested)
            self._arguments[name] = self._checked(name, self.signature.convert, name, value) if is_plain else nested
        if check := getattr(self.target, "check_arguments", None):
            self._check_early(check)

    def takes(self, name: str) -> bool:
        """Whether `build` would fill this parameter, here or in a nested component."""
        nested = _components_in([self._arguments, self._positional])
        return self._is_open(name) or any(component.takes(name) for component in nested)

    def require(self, offered: Collection[str]) -> None:
        """Fail if an argument without a default is neither in the config nor among those `offered`."""
        for name in self.signature.required:
            if self._is_open(name) and name not in offered and not self._partial:
                key = f"{self.key}.{name}"
                raise self._config.error(key, f"is missing: {self.path} needs it. Set {key}=... in the config.")

    def build(self, offered: Mapping[str, Any] | None = None) -> Any:
        """Call the target. `offered` values fill the named parameters that the config omits."""
        values = offered or {}
        self.require(values)
        positional, arguments = _map_components([self._positional, self._arguments], lambda part: part.build(values))
        arguments |= {name: value for name, value in values.items() if self._is_open(name)}
        if self._partial:
            return functools.partial(self.target, *positional, **arguments)
        try:
            return self.target(*positional, **arguments)
        except (TypeError, ValueError) as error:
            unknown = [name for name in arguments if name not in self.signature.named and _rejects(error, name)]
            if unknown:
                raise self._unknown(unknown[0], self.signature.inherited_names()) from error
            if isinstance(error, TypeError) and not re.search(r"__init__\(\) missing", str(error)):
                raise  # A bug in the constructor: its traceback is what helps.
            reason = "\n".join(str(error).splitlines()[:5])
            message = f"{self.path} refused its arguments: {reason}\n(raised at {last_frame(error)})"
            raise self._config.error(self.key, message) from error

    def _check_early(self, check: Callable[..., None]) -> None:
        """A class may check values, such as a model's name, before any data is fetched to build it."""
        signature = Signature(check)
        if all(name in self._arguments for name in signature.required):
            try:
                check(**{name: value for name, value in self._arguments.items() if name in signature.named})
            except ValueError as error:
                raise self._config.error(self.key, str(error)) from None

    def _is_open(self, name: str) -> bool:
        return name in list(self.signature.named)[len(self._positional) :] and name not in self._arguments

    def _nested(self, name: str, value: Any) -> Any:
        if not self._recursive:
            return value
        if is_component(value):
            return Component(self._config, f"{self.key}.{name}", value)
        if isinstance(value, dict):
            return {key: self._nested(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._nested(f"{name}.{index}", item) for index, item in enumerate(value)]
        return value

    def _option(self, name: str, kind: type, value: Any) -> Any:
        if name in self.signature.named:
            raise self._config.error(
                f"{self.key}.{name}",
                f"Lockstep reads this key itself, so {self.path} cannot take it. Rename the argument.",
            )
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self._config.error(f"{self.key}.{name}", f"should be a {kind.__name__}, not {value!r}.")
        return value

    def _unknown(self, name: str, also_valid: Any) -> Exception:
        advice = suggest(str(name), [*self.signature.named, *also_valid], shown=24)
        return self._config.error(f"{self.key}.{name}", f"{self.path} has no such argument. {advice}")

    def _checked(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BadTarget as problem:
            raise self._config.error(f"{self.key}.{name}", str(problem)) from None


def _rejects(error: Exception, name: str) -> bool:
    return bool(re.search(rf"unexpected keyword.*[`']{re.escape(name)}[`']", str(error), re.IGNORECASE))


def _components_in(value: Any) -> list[Component]:
    found: list[Component] = []
    _map_components(value, found.append)
    return found


def _map_components(value: Any, function: Callable[[Component], Any]) -> Any:
    """A copy of `value`, with `function` applied to each component inside it."""
    if isinstance(value, Component):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_components(item, function) for key, item in value.items()}
    return [_map_components(item, function) for item in value] if isinstance(value, list) else value
