"""A table's columns, and what one row of them holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from framework.data.annotations.blanks import blank_file
from framework.data.formats import dates
from framework.data.formats.cells import NO_VALUE, as_file, as_label, as_text
from framework.data.formats.numbers import NumberFormat, is_missing

ColumnKind = Literal["number", "date", "category", "text", "image", "audio"]


class Column(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    kind: ColumnKind
    unit: str = ""
    # How one file writes it:
    decimal: str = "."
    day_first: bool | None = None
    # From the training split:
    centres: list[float] = []  # One for each of its numbers.
    scales: list[float] = []
    values: list[str] = []  # Only a category has these.

    @property
    def input(self) -> str:
        """Give the column's name among a model's needs."""
        return self.kind if self.kind in ("text", "image", "audio") else "row"

    @property
    def width(self) -> int:
        """Count the numbers that the column gives."""
        return {"number": 1, "date": len(dates.PARTS)}.get(self.kind, 0)

    def read(self, cell: Any) -> Any:
        """What a cell holds: a list of numbers, a category, a text or a file. Raises ValueError."""
        if self.kind == "category":
            return as_category(cell, self.name)
        if self.kind == "text":
            return "" if (text := as_text(cell, repr(self.name)).strip()) in NO_VALUE else text
        if not self.width:
            return _file(cell, self.kind)
        try:
            return self.numbers(cell)
        except ValueError as error:
            raise ValueError(f"its '{self.name}' is {error}") from None

    def numbers(self, cell: Any) -> list[float]:
        """NaN where it is missing."""
        if self.kind == "number":
            return [math.nan if (value := NumberFormat(self.decimal, self.unit).read(cell)) is None else value]
        return [math.nan] * self.width if is_missing(cell) else dates.as_numbers(self.date(cell))

    def date(self, cell: Any) -> Any:
        return dates.read_date(as_label(cell), self.day_first)


class RowInputs(NamedTuple):
    numbers: list[float]
    categories: list[str]
    inputs: dict[str, Any]  # The text, the image and the sound, where the table has them.


def read_cells(columns: Sequence[Column], cells: Sequence[Any]) -> RowInputs:
    """Raises ValueError."""
    row, texts = RowInputs([], [], {}), {}
    for column, cell in zip(columns, cells, strict=True):
        value = column.read(cell)
        if column.kind == "category":
            row.categories.append(value)
        elif column.kind == "text":
            texts[column.name] = value
        elif column.width:
            row.numbers.extend(value)
        else:
            row.inputs[column.kind] = value
    if texts:
        row.inputs["text"] = joined_texts(texts)
    return row


def joined_texts(texts: Mapping[str, str | None]) -> str:
    """Join the texts of a row. If there are several, each follows its column's name."""
    return "\n".join(f"{name}: {text}" if len(texts) > 1 else text for name, text in texts.items() if text)


def as_category(cell: Any, name: str = "category") -> str:
    """Empty for a missing one. Letter case counts only in a code of one letter."""
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"its '{name}' is a {type(cell).__name__}, and must be one value")
    text = " ".join(as_label(cell).split())
    return "" if text in NO_VALUE else text if len(text) == 1 else text.casefold()


def _file(cell: Any, kind: str) -> Any:
    if isinstance(cell, Mapping) and not any(cell.values()):
        cell = None
    if isinstance(cell, str | float | None) and (text := as_text(cell).strip()) in ("", *NO_VALUE):
        return blank_file(kind)
    return text if isinstance(cell, str) else as_file(cell, kind) if isinstance(cell, dict | bytes) else cell
