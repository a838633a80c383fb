"""From a record to its targets, where those are numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.layout import Layout
from framework.data.formats.numbers import Decimal, NumberFormat, decimal_marks, unclear_decimal, usual_unit

UNCLEAR_NUMBERS = Kind(
    "Numbers that can be read in two ways", """Name the decimal mark: dataset.decimal=. or "dataset.decimal=','"."""
)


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
        """One target's number, or NaN."""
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
