"""The entry of one public class or function, from its signature and its docstrings."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import docstring_parser

from tools.reference.markdown import table, type_text, value_text


def entry(path: str, target: Any, options: Sequence[str], with_methods: bool) -> str:
    """Raise LookupError for anything that lacks its description, so that the reference has no gaps."""
    parts = [f"## {path.rpartition('.')[2]}", f"`{path}`", _description(path, target)]
    if options:
        parts[1] += f", which a config chooses with {' or '.join(f'`{option}`' for option in options)}"
    documented = _documented(target)
    if path.count(".") > 1 or "param" in documented:  # Users build the components, and get the other classes.
        parts += _arguments(path, target, documented.get("param", {}))
    if attributes := documented.get("attribute"):
        parts.append(table(("Attribute", "Meaning"), ((f"`{name}`", text) for name, text in attributes.items())))
    if with_methods and (methods := list(_methods(path, target))):
        parts.append(table(("Method", "Meaning"), methods))
    return "\n\n".join(parts)


def _parsed(target: Any) -> docstring_parser.Docstring:
    own = vars(target).get("__doc__") if inspect.isclass(target) else target.__doc__
    return docstring_parser.parse(own or "", docstring_parser.Style.GOOGLE)


def _description(path: str, target: Any) -> str:
    text = (_parsed(target).description or "").strip()
    if not text or text.startswith(f"{path.rpartition('.')[2]}("):  # A dataclass gives itself its signature.
        raise LookupError(f"{path} has no docstring.")
    return text


def _documented(target: Any) -> dict[str, dict[str, str]]:
    """Return the meanings under `Args:` and `Attributes:`. A subclass's words take the place of its base's."""
    found: dict[str, dict[str, str]] = {}
    for owner in getattr(target, "__mro__", [target]):
        if owner.__module__.startswith("framework."):
            for item in _parsed(owner).params:
                found.setdefault(item.args[0], {}).setdefault(item.arg_name, item.description or "")
    return found


def _arguments(path: str, target: Any, meanings: dict[str, str]) -> list[str]:
    parameters = inspect.signature(target).parameters
    if missing := [name for name in parameters if not meanings.get(name)]:
        raise LookupError(f"The docstring of {path} lacks {', '.join(missing)} under `Args:`.")
    typed = target.__init__ if inspect.isclass(target) and not dataclasses.is_dataclass(target) else target
    types = typing.get_type_hints(typed) if parameters else {}
    rows = [
        (f"`{name}`", type_text(types[name]), _default(target, parameters[name]), meaning)
        for name, meaning in meanings.items()
        if name in parameters
    ]
    return [table(("Argument", "Type", "Default", "Meaning"), rows)] if rows else []


def _default(target: Any, parameter: inspect.Parameter) -> str:
    field = getattr(target, "__dataclass_fields__", {}).get(parameter.name)
    if field and field.default_factory is not dataclasses.MISSING:
        return value_text(field.default_factory())
    return "no default" if parameter.default is parameter.empty else value_text(parameter.default)


def _methods(path: str, target: Any) -> Iterator[tuple[str, str]]:
    """A method with no docstring is not public."""
    for name, member in vars(target).items() if inspect.isclass(target) else ():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and function.__doc__ and not name.startswith("_"):
            own = list(inspect.signature(function).parameters.values())[1:]
            arguments = ", ".join(str(item.replace(annotation=item.empty)) for item in own)
            label = name if isinstance(member, property) else f"{name}({arguments})"
            meanings = (f"`{item.arg_name}`: {item.description}" for item in _parsed(function).params)
            yield f"`{label}`", "<br>".join([_description(f"{path}.{name}", function), *meanings])
