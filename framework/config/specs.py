"""From built objects back to plain specs that build them again, for a saved model."""

from collections.abc import Mapping
from typing import Any

from framework.public import PUBLIC


class Specs:
    """An object may define `export_arguments()`: those that replace its config's, so that it needs no download."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, dict[str, Any]]] = {}  # The object is kept, so that its id stays its own.
        self._entries: dict[int, tuple[str, Mapping[str, Any]]] = {}

    def note(self, built: Any, spec: dict[str, Any], key: str, options: Mapping[str, Any]) -> None:
        self._known[id(built)], self._entries[id(built)] = (built, spec), (key, options)

    def include(self, other: "Specs") -> None:
        self._known |= other._known  # noqa: SLF001 - It is of this class.
        self._entries |= other._entries  # noqa: SLF001 - It is of this class.

    def entry_of(self, built: Any) -> tuple[str | None, Mapping[str, Any]]:
        """Return the dotted key that an object was built from, and the keys there that Lockstep reads itself."""
        return self._entries.get(id(built), (None, {}))

    def as_configured(self, built: Any) -> Any:
        """Return the spec that the config gave for an object, without the object's own `export_arguments()`."""
        return self.describe(self._known[id(built)][1])

    def describe(self, value: Any) -> Any:
        """Raises TypeError for an object that neither came from the config nor can name its arguments."""
        exports = hasattr(value, "export_arguments")
        if exports or (id(value) in self._known and not _is_plain(value)):
            _, spec = self._known.get(id(value), (value, {"_target_": public_path(type(value))}))
            return self.describe(spec | (value.export_arguments() if exports else {}))
        if isinstance(value, Mapping):
            return {key: self.describe(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if _is_plain(value):
            return value
        raise TypeError(f"a {type(value).__name__} is neither a component of the config, nor has export_arguments()")


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def public_path(kind: type) -> str:
    public = (f"{module}.{kind.__name__}" for module in PUBLIC if PUBLIC[module].get(kind.__name__) == kind.__module__)
    return next(public, f"{kind.__module__}.{kind.__qualname__}")
