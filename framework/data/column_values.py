"""From a cell of a file, or from what a caller gives, to the value that a task's column holds."""

import json
import os
from pathlib import Path
from typing import Any

from PIL import Image

from framework.contracts import Column
from framework.data.checks.problems import Kind
from framework.data.formats.cells import as_file, as_text
from framework.data.processors.image_io import read_image, upright_rgb
from framework.errors import DataError

FILE_KINDS = ("image", "images", "audio", "video", "file")
BAD_ROW = Kind("Rows that cannot be used", "Correct them, or remove them.")


def read_value(name: str, column: Column, given: Any, folder: Path = Path()) -> Any:
    """Paths start from `folder`. This raises ValueError for a value that cannot be used."""
    value = _of_kind(name, column.kind, given, folder, column.max_value)
    try:
        return column.check(value) if column.check else value
    except (ValueError, TypeError) as error:  # Such a check as `float` raises the second for an empty cell.
        raise ValueError(f"its '{name}' is refused: {error}") from None


def _of_kind(name: str, kind: str, given: Any, folder: Path, max_value: float | None = None) -> Any:
    match kind:
        case "text":
            return as_text(given, f"'{name}'")
        case "json" if isinstance(given, str):
            try:
                return json.loads(given)
            except (ValueError, RecursionError):
                raise ValueError(f"its '{name}' is no JSON: {given!r:.60}") from None
        case "images":
            if not isinstance(listed := _of_kind(name, "json", given, folder), list | tuple):
                raise ValueError(f"its '{name}' is no list of images")
            return [_of_kind(name, "image", one, folder, max_value) for one in listed]
        case "image" if isinstance(given, Image.Image):
            return upright_rgb(given, max_value)
        case "image":
            try:
                return read_image(_file(name, given, folder), max_value=max_value)
            except DataError as error:
                raise ValueError(str(error).rstrip(".")) from None
        case "audio" | "video" | "file":
            return _file(name, given, folder)
    return given


def _file(name: str, given: Any, folder: Path) -> Path | bytes:
    file = as_file(os.fspath(given) if isinstance(given, os.PathLike) else given, f"'{name}'")
    if isinstance(file, bytes):
        return file
    if not os.path.exists(path := folder / str(file)):
        raise ValueError(f"its '{name}' names {path}, which does not exist")
    return path
