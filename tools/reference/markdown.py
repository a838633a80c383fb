"""Types, default values and tables, as a reader of the reference sees them."""

import collections.abc
import json
import os
import types
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_WORDS = {type(None): "null", os.PathLike: "path", Path: "path", collections.abc.Callable: "function", Any: "any"}
_CONTAINERS = {collections.abc.Sequence: "list", collections.abc.Collection: "list", collections.abc.Mapping: "dict"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", "&#124;") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def type_text(annotation: Any) -> str:
    """Say what a config may hold there, with no word of the validators behind it."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_text(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(type_text, arguments)))
    if origin is typing.Literal:
        return " or ".join(map(value_text, arguments))
    if origin in _WORDS:
        return _WORDS[origin]
    name = _CONTAINERS.get(origin) or getattr(origin, "__name__", str(origin))
    if name == "list" and arguments and arguments[0] is not Any:
        inner = type_text(arguments[0])
        return f"list of ({inner})" if " or " in inner else f"list of {inner}"
    return name


def value_text(value: Any) -> str:
    """Spell a value as YAML does."""
    text = value if isinstance(value, str) and value else json.dumps(value, default=lambda part: type(part).__name__)
    # In a table's cell, a bar can be escaped only outside of backticks.
    return f"<code>{text}</code>" if "|" in text else "`" + text.replace('"', "" if value != "" else '"') + "`"
