"""A first pass over a table, which counts each column's values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.cache import EMPTY
from framework.data.annotations.label_columns import UNCLEAR_NUMBERS
from framework.data.checks.problems import Kind, Problems
from framework.data.formats import dates
from framework.data.formats.cells import as_label, folded, visible
from framework.data.formats.delimited import SAME_NAME
from framework.data.formats.numbers import Decimal, decimal_marks, is_missing, unclear_decimal
from framework.data.processors.audio_io import is_sound
from framework.errors import abridge
from framework.tasks.tabular.blocks import Cells
from framework.tasks.tabular.column import Column
from framework.tasks.tabular.table_file import TableFile

NO_COLUMN = Kind("Missing columns", "Every file needs the columns of the training file.")
UNCLEAR_DATES = Kind("Dates that can be read in two ways", "Set dataset.day_first to true or false.")
TOO_WIDE = Kind("Tables that are too wide", "For so many numbers a sample, use a dataset of your own.")
NESTED = "\0"  # Stands for a list or an object.

MAX_COLUMNS = 10_000
_VALUES_KEPT, _MOST_A_COLUMN, _LONGEST_KEPT = 2_000_000, 20_000, 500
_TOTAL = r"^\s*((grand |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totale?|合计|合計):?\s*$"


@dataclass
class Profile:
    """A column with very many values is counted only up to the row that fills its room."""

    name: str
    decimal: Decimal | None  # The config's.
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    separator: str | None = None
    totals: list[tuple[str, str]] = field(default_factory=list)  # Each column and cell that says 'Total', in one row.

    def find(self, name: str) -> str | None:
        return name if name in self.counts else next((own for own in self.counts if folded(own) == folded(name)), None)

    def present(self, name: str) -> dict[str, int]:
        return self._present[name]

    @cached_property
    def _present(self) -> dict[str, dict[str, int]]:
        return {
            name: {cell: count for cell, count in counts.items() if not is_missing(cell)}
            for name, counts in self.counts.items()
        }

    @cached_property
    def decimal_marks(self) -> Mapping[str, str | None]:
        return decimal_marks({name: self.present(name) for name in self.counts}, self.separator, self.decimal)

    def as_written(
        self,
        columns: Sequence[Column],
        day_first: bool | None,
        problems: Problems,
        or_as_trained: bool = False,
    ) -> list[Column]:
        """The columns under this file's names for them, with its way of writing numbers and dates."""
        found, marks = [], dict(self.decimal_marks)
        for column in columns:
            if (name := self.find(column.name)) is None:
                problems.add(NO_COLUMN, self.name, f"no '{column.name}', only {abridge(self.counts)}")
                continue
            if or_as_trained and marks[name] is None:
                marks[name] = column.decimal
            if column.kind == "number" and marks[name] is None:
                problems.add(UNCLEAR_NUMBERS, self.name, unclear_decimal(name, self.counts[name]))
            order = day_first
            if column.kind == "date" and order is None:
                order = dates.day_comes_first(self.counts[name], column.day_first if or_as_trained else None)
            if column.kind == "date" and order is None and any(map(dates.is_unclear, self.counts[name])):
                example = next(filter(dates.is_unclear, self.counts[name]))
                problems.add(UNCLEAR_DATES, self.name, f"in '{name}', {example} may begin with the day or the month")
            found.append(column.model_copy(update={"name": name, "decimal": marks[name] or ".", "day_first": order}))
        return found


def profile_of(file: TableFile, decimal: Decimal | None, problems: Problems) -> Profile:
    path, before, totals = file.path, len(problems), Counter[tuple[str, str]]()
    profile = Profile(str(path), decimal)
    for block in file.blocks(problems):
        if len(profile.counts.keys() | block.columns.keys()) > MAX_COLUMNS:
            problems.add(TOO_WIDE, str(path), f"it has over {MAX_COLUMNS:,} columns")
            break
        room = min(_MOST_A_COLUMN, _VALUES_KEPT // (len(block.columns) or 1))
        for name, cells in block.columns.items():
            _count(cells, profile.counts.setdefault(name, Counter()), room)
            totals.update({(name, cell): count for cell, count in _totals(cells)})
    profile.totals = [pair for pair, count in totals.items() if count == 1]
    for name, count in Counter(map(folded, profile.counts)).items():
        if count > 1:
            problems.add(SAME_NAME, str(path), f"it has '{name}' in {count} spellings")
    if not profile.counts and len(problems) == before:
        problems.add(EMPTY, str(path), "it has none below its header")
    profile.separator = file.layout.separator
    return profile


def _count(cells: Cells, counts: Counter[str], room: int) -> None:
    if len(counts) >= room:
        return
    shown, new, codes = [], set(), cells.codes
    for cell in cells.listed():
        shown.append(text := visible(cell[:_LONGEST_KEPT]) if isinstance(cell, str) else _shown(cell))
        if text not in counts:
            new.add(text)
        if len(counts) + len(new) == room:
            codes = codes[: np.argmax(codes == len(shown) - 1) + 1]
            break
    for text, count in zip(shown, np.bincount(codes).tolist(), strict=True):
        counts[text] += count


def _totals(cells: Cells) -> list[tuple[str, int]]:
    """Each value that would name a row of totals, with its number of rows."""
    texts = cells.texts
    if isinstance(cells.values, list):
        texts = pa.array(
            [own if isinstance(own, str) and own.isprintable() else None for own in cells.values], "string"
        )
    if texts is None:
        return []
    places = np.flatnonzero(pc.match_substring_regex(texts, _TOTAL, ignore_case=True).fill_null(False))
    return [(texts[place].as_py().strip(), int(np.count_nonzero(cells.codes == place))) for place in places]


def _shown(cell: Any) -> str:
    if isinstance(cell, dict) and cell and cell.keys() <= {"bytes", "path"}:
        return _shown(cell.get("bytes") or cell.get("path"))
    if isinstance(cell, bytes):
        return ".wav" if is_sound(cell) else ".png"
    return NESTED if isinstance(cell, list | dict) else as_label(cell)
