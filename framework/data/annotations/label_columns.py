"""From a record to its labels, or to its targets where those are numbers."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_flag, as_label, as_list
from framework.data.formats.layout import Layout
from framework.data.formats.numbers import Decimal, NumberFormat, decimal_marks, unclear_decimal, usual_unit

UNCLEAR_NUMBERS = Kind(
    "Numbers that can be read in two ways", """Name the decimal mark: dataset.decimal=. or "dataset.decimal=','"."""
)


@dataclass(frozen=True)
class LabelReader:
    """`positions` names the places of a multi-hot list, once the first rows have shown that the column holds such."""

    separators: str
    classes: Sequence[str]  # The config lists these.
    no_value: Collection[str]
    positions: Sequence[str] = ()
    are_numbers: bool = False
    decimal: Decimal | None = None

    def one(self, cell: Any) -> list[str] | None:
        if isinstance(cell, list):
            raise ValueError("its label is a list; for several labels, name the column as dataset.columns.labels")
        return [name] if (name := as_label(cell)) and name not in self.no_value else None

    def several(self, cell: Any) -> list[str] | None:
        if cell is None:
            return None
        if not self.positions:
            return [name for name in map(as_label, self._parts(cell)) if name and name not in self.no_value]
        if len(flags := self._flags(cell)) != len(self.positions):
            raise ValueError(
                f"its labels are not {len(self.positions)} of 0 or 1, a multi-hot list like the first rows'"
            )
        return [name for name, holds in zip(self.positions, flags, strict=True) if holds]

    def answers(self, cell: Any) -> list[str] | None:
        parts = [] if cell is None else self._parts(cell)
        return (
            list(filter(None, (as_label(part.get("answer") if isinstance(part, dict) else part) for part in parts)))
            or None
        )

    def multi_hot_classes(self, cells: Sequence[Any]) -> list[str]:
        """Empty unless the cells are lists of 0 and 1, of one length. [0, 1] alone could as well be two names."""
        lists = {tuple(self._flags(cell)) for cell in cells if cell not in (None, "")}
        if len(lengths := set(map(len, lists))) != 1 or (length := lengths.pop()) < 2 or lists == {(False, True)}:
            return []
        return list(self.classes) if len(self.classes) == length else [str(place) for place in range(length)]

    def _flags(self, cell: Any) -> list[bool]:
        """Empty if it holds anything else."""
        with suppress(ValueError):
            parts = self._parts(cell)
            flags = list(map(as_flag, parts[0].split() if len(parts) == 1 and isinstance(parts[0], str) else parts))
            if None not in flags:
                return list(map(bool, flags))
        return []

    def _parts(self, cell: Any) -> list[Any]:
        if not isinstance(cell, str):
            return cell if isinstance(cell, list) else [cell]
        if (listed := as_list(cell)) is not None:
            return listed
        return re.split(f"[{re.escape(self.separators)}]", cell) if self.separators else [cell]


def from_flags(record: Mapping[str, Any], columns: Sequence[str], role: str) -> list[str] | None:
    """The labels of a record that has a column of 0 and 1 for each class."""
    if all(record.get(name) in (None, "") for name in columns):
        return None
    flags = {name: as_flag(record.get(name)) for name in columns}
    if odd := [name for name, flag in flags.items() if flag is None]:
        raise ValueError(f"its '{odd[0]}' is {record.get(odd[0])!r:.40}, not 0 or 1")
    names = [name for name, flag in flags.items() if flag]
    if role == "label" and len(names) != 1:
        raise ValueError(f"it has {len(names)} classes, not one; for any number, list them in dataset.columns.labels")
    return names


def flag_columns(records: Sequence[Mapping[str, Any]], names: Collection[str]) -> list[str]:
    return [name for name in names if all(as_flag(record.get(name)) is not None for record in records)]


class TargetReader:
    def __init__(
        self,
        columns: Sequence[str],
        some: Sequence[Mapping[str, Any]],
        decimal: Decimal | None,
        layout: Layout,
        problems: Problems,
    ) -> None:
        """`some` records show how the file writes numbers."""
        names = {*columns, *some[0]}
        cells = {name: {cell for record in some if isinstance(cell := record.get(name), str)} for name in names}
        marks = decimal_marks(cells, layout.separator, decimal)
        for name in (name for name in columns if marks[name] is None):
            problems.add(UNCLEAR_NUMBERS, layout.origin.name, unclear_decimal(name, sorted(cells[name])))
        self.formats = {name: NumberFormat(marks[name] or ".", usual_unit(sorted(cells[name]))) for name in columns}
        layout.units = [own.unit for own in self.formats.values()]

    def read(self, name: str, cell: Any) -> list[float]:
        """Return one target's number in a list, or NaN if it is missing."""
        try:
            value = self.formats[name].read(cell)
        except ValueError as error:
            raise ValueError(f"its '{name}' is {error}") from None
        return [math.nan if value is None else value]

    def __call__(self, record: Mapping[str, Any], found: object = None) -> list[str] | None:
        values = {name: self.read(name, record.get(name))[0] for name in self.formats}
        if len(missing := [name for name, value in values.items() if math.isnan(value)]) == len(values):
            return None
        if missing:
            raise ValueError(f"it has some of the targets, and no '{missing[0]}'")
        return list(map(repr, values.values()))
