"""A table's columns, and what one row of them holds."""

import io
import math
import wave
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from PIL import Image
from pydantic import BaseModel, ConfigDict

from framework.data.tables import dates
from framework.data.tables.cells import NO_VALUE, as_file, as_label, as_text
from framework.data.tables.numbers import NumberFormat, is_missing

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
    values: list[str] = []  # Of a category.

    @property
    def input(self) -> str:
        """Its name among a model's needs."""
        return self.kind if self.kind in ("text", "image", "audio") else "row"

    @property
    def width(self) -> int:
        """How many numbers it gives."""
        return {"number": 1, "date": len(dates.PARTS)}.get(self.kind, 0)

    def numbers(self, cell: Any) -> list[float]:
        """NaN where it is missing."""
        if self.kind == "number":
            return [math.nan if (value := NumberFormat(self.decimal, self.unit).read(cell)) is None else value]
        return [math.nan] * self.width if is_missing(cell) else dates.as_numbers(self.date(cell))

    def date(self, cell: Any) -> Any:
        return dates.read_date(as_label(cell), self.day_first)


class Cells(NamedTuple):
    numbers: list[float]
    categories: list[str]
    inputs: dict[str, Any]  # The text, the image and the sound, where the table has them.


def read_cells(columns: Sequence[Column], cells: Sequence[Any]) -> Cells:
    """Raises ValueError."""
    row, texts = Cells([], [], {}), {}
    for column, cell in zip(columns, cells, strict=True):
        if column.kind == "category":
            row.categories.append(as_category(cell, column.name))
        elif column.kind == "text":
            texts[column.name] = "" if (text := as_text(cell, repr(column.name)).strip()) in NO_VALUE else text
        elif column.width:
            try:
                row.numbers.extend(column.numbers(cell))
            except ValueError as error:
                raise ValueError(f"its '{column.name}' is {error}") from None
        else:
            row.inputs[column.kind] = _file(cell, column.kind)
    if texts:
        named = (f"{name}: {text}" for name, text in texts.items() if text)
        row.inputs["text"] = "\n".join(named if len(texts) > 1 else texts.values())
    return row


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
        return _blank(kind)
    return text if isinstance(cell, str) else as_file(cell, kind) if isinstance(cell, dict | bytes) else cell


@cache
def _blank(kind: str) -> bytes:
    """A grey picture or a moment of silence stands for a missing one."""
    file = io.BytesIO()
    if kind == "image":
        Image.new("RGB", (8, 8), "grey").save(file, "BMP")
    else:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(bytes(3200))
    return file.getvalue()
