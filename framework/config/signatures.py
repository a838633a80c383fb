"""Finding what a `_target_` names, and what its signature accepts."""

import enum
import importlib
import inspect
import pkgutil
import sys
import traceback
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from framework.config.schema import wrong_value
from framework.errors import suggest
from framework.public import PUBLIC

_located_packages: set[str] = set()


class BadTarget(Exception):
    """The message says what is wrong; the caller adds the file and key."""


def locate(path: object) -> Callable[..., Any]:
    if not isinstance(path, str) or "." not in path or not all(path.split(".")):
        raise BadTarget(f"should be a dotted path such as my_project.parts.Net, not {path!r}.")
    parts = path.split(".")
    _located_packages.add(parts[0])
    found: Any = None
    for depth, part in enumerate(parts):
        if depth and hasattr(found, part):
            found = getattr(found, part)
        elif depth == 0 or hasattr(found, "__path__"):
            found = _import(".".join(parts[: depth + 1]), found)
        else:
            raise _no_such_name(found, part)
    if not callable(found):
        raise BadTarget(f"{path} is not a class or function. {suggest(parts[-1], _names_in(found))}")
    return found


def has_located_foreign_code() -> bool:
    """Whether this process has imported a target that is neither Lockstep's nor torch's."""
    return not _located_packages <= {"framework", "torch"}


def last_frame(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"


def _import(name: str, parent: ModuleType | None) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == name):
            raise BadTarget(
                f"importing {name} failed at {last_frame(error)}: {type(error).__name__}: {error}"
            ) from None
    if parent is not None:
        raise _no_such_name(parent, name.rpartition(".")[2])
    folders = [path.rpartition("/")[2] for path in sys.path]
    near = suggest(name, [*folders, "framework", *(module.name for module in pkgutil.iter_modules())])
    raise BadTarget(
        f"there is no module '{name}'. {near if near.startswith('Did') else ''}\n"
        "For a project of your own, set env.user_dir to its folder (for a saved model: --user-dir). "
        "For a library, install it."
    )


def _no_such_name(owner: Any, name: str) -> BadTarget:
    origin = f" ({owner.__file__})" if getattr(owner, "__file__", None) and owner.__name__ not in PUBLIC else ""
    return BadTarget(f"{owner.__name__}{origin} has no '{name}'. {suggest(name, _names_in(owner))}")


def _names_in(owner: Any) -> list[str]:
    if owner.__name__ in PUBLIC:
        return [*PUBLIC[owner.__name__], *(name.rpartition(".")[2] for name in PUBLIC if owner.__name__ == "framework")]
    modules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    return [name for name in (*dir(owner), *modules) if not name.startswith("_")]


def is_from_torch(target: Any) -> bool:
    """For a module, whether its `forward` is torch's."""
    return str(getattr(getattr(target, "forward", target), "__module__", "")).startswith("torch")


def converted(annotation: Any, value: Any) -> Any:
    try:
        result = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
        result = list(result) if isinstance(result, Iterator) else result
    except PydanticUserError:  # Not a type that pydantic can check.
        return value
    except ValidationError as error:
        if (made := _as_torch_value(annotation, value)) is not None:
            return made
        raise BadTarget(wrong_value(error.errors()[0]["msg"], value)) from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise BadTarget(wrong_value("should be a number", value))
    return result


def _as_torch_value(annotation: Any, value: Any) -> Any:
    """In YAML, numbers stand for a tensor and a name for a dtype. If the annotation names torch, it is imported."""
    torch, kinds = sys.modules.get("torch"), (annotation, *typing.get_args(annotation))
    if torch and torch.dtype in kinds and isinstance(value, str):
        dtype = getattr(torch, value.removeprefix("torch."), None)
        return dtype if isinstance(dtype, torch.dtype) else None
    if torch and torch.Tensor in kinds and type(value) in (list, int, float):
        with suppress(TypeError, ValueError):
            return torch.tensor(value, dtype=torch.get_default_dtype())
    return None


class Signature:
    """The keyword arguments of a class or function."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except ValueError:  # Written in C.
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self.open_ended = any(item.kind is item.VAR_KEYWORD for item in parameters)
        self.named = {
            item.name: item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
        }
        self.required = [name for name, item in self.named.items() if item.default is item.empty]

    def inherited_names(self) -> Iterator[str]:
        """What `**kwargs` most likely goes on to."""
        for base in getattr(self._target, "__mro__", ()):
            yield from Signature(base).named

    def convert(self, name: str, value: Any) -> Any:
        """The value as the annotation wants it: a tuple for a list, a float for an int, a tensor for numbers."""
        parameter = self.named.get(name)
        if parameter is None or (value is None and parameter.default is None):
            return value
        return converted(self._annotation(parameter, value), value)

    def _annotation(self, parameter: inspect.Parameter, value: Any) -> Any:
        annotation = parameter.annotation
        if annotation is parameter.empty:
            # Text where the default is a number is a typo; beyond that, a default says little.
            return type(parameter.default) if type(parameter.default) is float and isinstance(value, str) else Any
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, vars(sys.modules[self._target.__module__]))
            except Exception:  # A name that exists for type checkers only.
                return Any
        members = typing.get_args(annotation) or (annotation,)
        # Libraries such as torchvision take an enum member's name, which pydantic would refuse.
        return Any if any(isinstance(member, enum.EnumMeta) for member in members) else annotation
