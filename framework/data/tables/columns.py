"""From a user's records to rows: which column plays which role, and what its cells mean."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

from framework.data.builder import SPLIT_NAMES
from framework.data.tables.problems import Kind, Problems
from framework.data.tables.records import Records
from framework.data.tables.rows import LABEL_ROLES, Layout, Row
from framework.errors import abridge

Role = Literal["id", "image", "features", "text", "label", "labels", "answers", "split"]

_USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "question_id"),
    "image": ("image", "img", "image_path", "file_name", "filename"),
    "features": ("features",),
    "text": ("text", "question", "caption", "sentence"),
    "label": ("label", "answer"),
    "labels": ("labels",),
    "answers": ("answers",),
    "split": ("split",),
}
MISSING_COLUMN = Kind("Missing columns", "Name yours as in dataset.columns.text=title, or rename them.")
BAD_CELL = Kind("Cells that cannot be used", "Fill them in, or remove their rows.")


class Columns:
    """Names match whatever their case, and a space or a hyphen matches an underscore."""

    def __init__(self, named: Mapping[Role, str | None], required: Collection[str], label_separators: str) -> None:
        self._named = {str(role): name for role, name in named.items()}
        self._required = set(required)
        self._separators = re.compile(f"[{re.escape(label_separators)}]" if label_separators else r"\Z")
        taken = {_folded(name) for name in self._named.values() if name}
        has_own_labels = any(self._named.get(role) for role in LABEL_ROLES)
        self._candidates = {
            role: [name for name in names if name not in taken and not (has_own_labels and role in LABEL_ROLES)]
            for role, names in _USUAL_NAMES.items()
        } | {role: [_folded(name)] if name else [] for role, name in self._named.items()}

    def score(self, header: list[str]) -> int:
        return len(self.find(header))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Role -> column. Of the roles for labels, only the first that is there counts."""
        present = {_folded(name): name for name in reversed(list(names))}
        found = {
            role: present[name]
            for role, candidates in self._candidates.items()
            for name in reversed(candidates)
            if name in present
        }
        for spare in [role for role in reversed(LABEL_ROLES) if role in found][1:]:
            del found[spare]
        return found

    def rows(self, records: Records, layout: Layout, problems: Problems) -> Iterator[Row]:
        """The first record says which columns the file has. One that lacks a column's value later is a problem."""
        first: dict[str, str] | None = None
        names: Any = None
        for index, (place, record) in enumerate(records):
            if record.keys() != names:
                names, found = record.keys(), self.find(record)
                layout.label_role = layout.label_role or next((role for role in LABEL_ROLES if role in found), None)
            if first is None:
                first = found
                self._check_header(found, names, layout, problems)
            try:
                if found is not first and (odd := (first.keys() ^ found.keys()) - {*LABEL_ROLES}):
                    role = min(odd)
                    raise ValueError(f"it has {'no' if role in first else 'a'} {role}, unlike the first row")
                yield self._row(place, index, {role: record[name] for role, name in found.items()})
            except ValueError as error:
                problems.add(BAD_CELL, layout.origin.at(place), str(error))

    def _check_header(self, found: Mapping[str, str], names: Iterable[str], layout: Layout, problems: Problems) -> None:
        # A split may lack labels. Whether the training split has them is known only once its rows are chosen.
        wanted = (self._required | {role for role, name in self._named.items() if name}) - {*LABEL_ROLES, "split"}
        if "image" in found and not self._named.get("features"):
            wanted -= {"features"}  # Their files are then named after the images.
        if not wanted and not found.keys() & {"image", "features", "text"}:
            wanted = {"image", "text"}
        for role in sorted(wanted - found.keys()):
            sought = " or ".join(f"'{name}'" for name in self._candidates[role]) or "column"
            problems.add(MISSING_COLUMN, layout.origin.name, f"no {sought} for the {role}, only {abridge(names)}")

    def _row(self, place: int, index: int, cells: dict[str, Any]) -> Row:
        get = cells.get
        return Row(
            place,
            _id(cells["id"]) if "id" in cells else index,
            _image(cells["image"]) if "image" in cells else None,
            _text(cells["text"]) if "text" in cells else None,
            self._labels(get("label"), get("labels"), get("answers")),
            _filled(cells["features"], "features") if "features" in cells else None,
            _split(cells["split"]) if "split" in cells else None,
        )

    def _labels(self, one: Any, several: Any, answers: Any) -> list[str] | None:
        if one is not None:
            if isinstance(one, list):
                raise ValueError("its label is a list; for several labels, name the column as dataset.columns.labels")
            return [name] if (name := _label(one)) else None
        if (values := several if answers is None else answers) is None:
            return None
        if isinstance(values, str):
            values = _listed(values) if values.lstrip().startswith("[") else self._separators.split(values)
        values = values if isinstance(values, list) else [values]
        names = [_label(value.get("answer") if isinstance(value, dict) else value) for value in values]
        return list(filter(None, names)) or (None if several is None else [])


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def _filled(value: Any, role: str) -> str:
    if not (text := _text(value, role).strip()):
        raise ValueError(f"its {role} is empty")
    return text


def _id(value: Any) -> str | int:
    return value if type(value) is int else _filled(value, "id")


def _image(value: Any) -> str | bytes:
    if isinstance(value, dict):  # As Hugging Face's datasets store one.
        value = value.get("bytes") or value.get("path")
    return value if isinstance(value, bytes) else _filled(value, "image")


def _text(value: Any, role: str = "text") -> str:
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # JSON can spell half of a character, which nothing can store.
        return value
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"its {role} is a {type(value).__name__}, and must be one micro-batch of text")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def _label(value: Any) -> str:
    """1, 1.0 and "1" are one label, as tools that write tables turn each into the others."""
    name = str(value).lower() if isinstance(value, bool) else _text(value, "label").strip()
    if name.endswith(".0") and name[:-2].lstrip("-").isdigit():
        return name[:-2]
    return unicodedata.normalize("NFC", name)


def _listed(text: str) -> Any:
    """A list in a cell, as JSON or as Python prints it."""
    try:
        return json.loads(text, parse_float=str)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        raise ValueError(f'{text:.60} is not a list such as ["a", "b"]') from None


def _split(value: Any) -> str:
    if (name := _text(value, "split").strip().lower()) not in SPLIT_NAMES:
        raise ValueError(f"its split is '{name}', not train, val or test; dataset.columns.split=null ignores that")
    return SPLIT_NAMES[name]
