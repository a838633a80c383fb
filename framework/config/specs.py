"""From built objects back to plain specs that build them again, for a saved model."""

from collections.abc import Mapping
from typing import Any

from framework.public import PUBLIC


class Specs:
    """An object may define `export_arguments()`: those that replace its config's, so that it needs no download."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, dict[str, Any]]] = {}  # The object is kept, so that its id stays its own.

    def note(self, built: Any, spec: dict[str, Any]) -> None:
        self._known[id(built)] = built, spec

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
