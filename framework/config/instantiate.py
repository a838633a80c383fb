"""Checking a component's keys against its signature, and building it."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from framework.config.signatures import BadTarget, Signature, converted, is_from_torch, last_frame, locate
from framework.config.specs import Specs
from framework.config.tree import is_component
from framework.errors import suggest

HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
Blame = Callable[[str, str], Exception]  # From a key and a message, the error that says where the key was set.
# From a dotted key, its target and its spec: the keys that the framework reads itself, with their types.
EntryKeys = Callable[[str, Any, Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Deferred:
    """What a class gets for those components among its `deferred_arguments`: it builds them when it needs them."""

    build: Callable[[], Any]
    spec: Mapping[str, Any]


class Component:
    """One `_target_` of the config. Making it checks all that can be known without building anything."""

    def __init__(
        self,
        key: str,
        spec: Mapping[str, Any],
        error: Blame,
        entry_keys: EntryKeys | None = None,
        nested_keys: EntryKeys | None = None,
    ) -> None:
        """`entry_keys` is asked for this component, and `nested_keys` for those within it."""
        self._nested_keys = nested_keys
        self._error, self.spec, self.key, self.path = error, spec, key, spec["_target_"]
        self.target: Callable[..., Any] = self._checked("_target_", locate, self.path)
        self.signature = Signature(self.target)
        reserved = entry_keys(key, self.target, spec) if entry_keys else {}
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
            if isinstance(nested, Component) and name in getattr(self.target, "deferred_arguments", ()):
                nested.require(())  # Nothing is injected: a plain class's arguments mean what they mean in a script.
                self._arguments[name] = Deferred(nested.build, nested.spec)
        self.ask("check_arguments")  # Such as a model's name, before any data is fetched to build it.

    def with_nested(self) -> list["Component"]:
        return [self, *(part for nested in self._direct_parts() for part in nested.with_nested())]

    def ask(self, hook: str) -> Any:
        """Call a static method of the target, if it has it, with those of the config's arguments that it names."""
        if (method := getattr(self.target, hook, None)) is None:
            return None
        signature = Signature(method)
        if any(name not in self._arguments for name in signature.required):
            return None
        try:
            return method(**{name: value for name, value in self._arguments.items() if name in signature.named})
        except ValueError as error:
            raise self._error(self.key, str(error)) from None

    def argument(self, name: str) -> Any:
        """What the config gives for it, or None."""
        return self._arguments.get(name)

    def takes(self, name: str) -> bool:
        """Whether `build` would fill this parameter, here or in a nested component."""
        return any(part.is_open(name) for part in self.with_nested())

    def lacking(self, injected: Collection[str]) -> list[str]:
        """The arguments without a default that are neither in the config nor among those `injected`."""
        required = [] if self._partial else self.signature.required
        return [name for name in required if self.is_open(name) and name not in injected]

    def require(self, injected: Collection[str]) -> None:
        if missing := self.lacking(injected):
            key = f"{self.key}.{missing[0]}"
            is_passed_on = inspect.isfunction(self.target) and "." in self.key
            other = f" To pass the function itself, set {self.key}._partial_=true." if is_passed_on else ""
            raise self._error(key, f"is missing: {self.path} needs it. Set {key}=... in the config.{other}")

    def build(
        self,
        injected: Mapping[str, Any] | None = None,
        specs: Specs | None = None,
        injected_at: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Any:
        """Call the target. `injected` values fill the named parameters that the config omits.

        `injected_at` has more of them, for the component at a dotted key and those inside it.
        """
        values = {**(injected or {}), **(injected_at or {}).get(self.key, {})}
        self.require(values)
        positional, arguments = _map_components(
            [self._positional, self._arguments], lambda part: part.build(values, specs, injected_at)
        )
        built = self._call(
            positional, {name: value for name, value in values.items() if self.is_open(name)} | arguments
        )
        if specs:
            nested = {name: arguments[name] for name, value in self._arguments.items() if _components_in(value)}
            specs.note(
                built, {**self.spec, **nested, **({"_args_": positional} if positional else {})}, self.key, self.options
            )
        return built

    def _call(self, positional: list[Any], arguments: dict[str, Any]) -> Any:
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
            raise self._error(self.key, message) from error

    def _direct_parts(self) -> list["Component"]:
        return _components_in([self._arguments, self._positional])

    def is_open(self, name: str) -> bool:
        return name in list(self.signature.named)[len(self._positional) :] and name not in self._arguments

    def _nested(self, name: str, value: Any) -> Any:
        if not self._recursive:
            return value
        if is_component(value):
            return Component(f"{self.key}.{name}", value, self._error, self._nested_keys, self._nested_keys)
        if isinstance(value, dict):
            return {key: self._nested(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._nested(f"{name}.{index}", item) for index, item in enumerate(value)]
        return value

    def _option(self, name: str, kind: Any, value: Any) -> Any:
        if name in self.signature.named and not is_from_torch(self.target):
            raise self._error(
                f"{self.key}.{name}",
                f"Lockstep reads this key itself, so {self.path} cannot take it. Rename the argument.",
            )
        if kind not in (float, str, bool):
            return self._checked(name, converted, kind, value)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self._error(f"{self.key}.{name}", f"should be a {kind.__name__}, not {value!r}.")
        return value

    def _unknown(self, name: str, also_valid: Any) -> Exception:
        advice = suggest(str(name), [*self.signature.named, *also_valid], shown=24)
        return self._error(f"{self.key}.{name}", f"{self.path} has no such argument. {advice}")

    def _checked(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BadTarget as problem:
            raise self._error(f"{self.key}.{name}", str(problem)) from None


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
