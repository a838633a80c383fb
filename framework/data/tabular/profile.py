"""A first pass over a table, which counts each column's values."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.processors.audio_io import is_sound
from framework.data.tables import dates
from framework.data.tables.cache import EMPTY
from framework.data.tables.cells import as_label, folded, visible
from framework.data.tables.delimited import SAME_NAME
from framework.data.tables.numbers import Decimal, decimal_marks, is_missing, unclear_decimal
from framework.data.tables.records import read_records, with_class_names
from framework.data.tables.rows import Layout, Records
from framework.data.tables.target_columns import UNCLEAR_NUMBERS
from framework.data.tabular.column import Column
from framework.errors import abridge

NO_COLUMN = Kind("Missing columns", "Every file needs the columns of the training file.")
UNCLEAR_DATES = Kind("Dates that can be read in two ways", "Set dataset.day_first to true or false.")
TOO_WIDE = Kind("Tables that are too wide", "For so many numbers a sample, use a dataset of your own.")
NESTED = "\0"  # Stands for a list or an object.

MAX_COLUMNS = 10_000
_VALUES_KEPT, _MOST_A_COLUMN, _LONGEST_KEPT = 2_000_000, 20_000, 500


@dataclass
class Profile:
    """A column with very many values is counted only up to the row that fills its room."""

    name: str
    decimal: Decimal | None  # The config's.
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    separator: str | None = None

    def find(self, name: str) -> str | None:
        return name if name in self.counts else next((own for own in self.counts if folded(own) == folded(name)), None)

    def present(self, name: str) -> dict[str, int]:
        return {cell: count for cell, count in self.counts[name].items() if not is_missing(cell)}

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


def profile_of(
    path: Path, known: Collection[str], quotes: bool | None, decimal: Decimal | None, problems: Problems
) -> Profile:
    """`known` names tell the header from a title above it."""
    profile, layout, before = Profile(str(path), decimal), Layout(Origin(str(path))), len(problems)
    for _, record in read_table(path, known, quotes, layout, problems):
        room = min(_MOST_A_COLUMN, _VALUES_KEPT // (len(record) or 1))
        for name, cell in record.items():
            if (counts := profile.counts.get(name)) is None:
                counts = profile.counts[name] = Counter()
            if len(counts) < room:
                counts[visible(cell[:_LONGEST_KEPT]) if isinstance(cell, str) else _shown(cell)] += 1
        if len(profile.counts) > MAX_COLUMNS:
            problems.add(TOO_WIDE, str(path), f"it has over {MAX_COLUMNS:,} columns")
            break
    for name, count in Counter(map(folded, profile.counts)).items():
        if count > 1:
            problems.add(SAME_NAME, str(path), f"it has '{name}' in {count} spellings")
    if not profile.counts and len(problems) == before:
        problems.add(EMPTY, str(path), "it has none below its header")
    profile.separator = layout.separator
    return profile


def read_table(path: Path, known: Collection[str], quotes: bool | None, layout: Layout, problems: Problems) -> Records:
    wanted = set(map(folded, known))

    def score(header: list[str]) -> int:
        """Never 0, since every column counts."""
        return 1 + len(wanted.intersection(map(folded, header)))

    records = read_records(path, score, quotes, layout, problems)
    return with_class_names(records, path) if path.suffix.lower() == ".parquet" else records


def _shown(cell: Any) -> str:
    if isinstance(cell, dict) and cell and cell.keys() <= {"bytes", "path"}:
        return _shown(cell.get("bytes") or cell.get("path"))
    if isinstance(cell, bytes):
        return ".wav" if is_sound(cell) else ".png"
    return NESTED if isinstance(cell, list | dict) else as_label(cell)
