"""From a file whose columns are known to its rows."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from framework.data.tables.cells import folded
from framework.data.tables.columns import Record
from framework.data.tables.numbers import is_missing
from framework.data.tables.rows import Row
from framework.data.tables.split_rules import SplitRules, typed
from framework.data.tabular.column import Column, read_cells
from framework.data.tabular.profile import Profile
from framework.errors import SettingError, suggest

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totale?|合计|合計):?", re.IGNORECASE)


class RowFinisher:
    """Adds a record's inputs to a row that has its id and its target."""

    def __init__(
        self,
        columns: Sequence[Column],
        written: Sequence[Column],
        profile: Profile,
        rules: SplitRules,
        named: Collection[str],
    ) -> None:
        """`written` are the columns as this file has them. The config has `named` some, which are then not doubted."""
        self._totals = {
            name: cell
            for name, counts in profile.counts.items()
            for cell, count in counts.items()
            if count == 1 and _TOTAL.fullmatch(cell) and folded(name) not in map(folded, named)
        }
        self._keys = [column.name for column in written]
        self._columns = [
            own.model_copy(update={"name": usual.name}) for own, usual in zip(written, columns, strict=True)
        ]
        self._rules, self._marks = rules, profile.decimal_marks
        self._dates = {column.name: column for column in written if column.kind == "date"}
        self._compared = {name: profile.find(name) or "" for name in rules.names}
        for name in (name for name, found in self._compared.items() if not found):
            advice = suggest(name, map(folded, profile.counts))
            raise SettingError("dataset.splits", f"{profile.name} has no column '{name}'. Put text in quotes. {advice}")

    def __call__(self, row: Row, record: Record) -> Row:
        for name, cell in ((name, record.get(name)) for name in self._totals):
            if isinstance(cell, str) and cell.strip() == self._totals[name]:
                raise ValueError(f"it looks like a row of totals. If it is a sample, name '{name}' in dataset.kinds")
        try:
            numbers, categories, inputs = read_cells(self._columns, [record.get(key) for key in self._keys])
        except ValueError as error:
            raise ValueError(f"{error} (dataset.kinds or dataset.ignore reads the column otherwise)") from None
        files = [inputs.get(role) for role in ("image", "audio")]
        subject = next((file for file in files if isinstance(file, str)), str(row.id))
        row = row._replace(numbers=numbers, categories=categories, subject=subject, **inputs)
        if not self._compared or row.split not in (None, "train"):
            return row
        values = {name: self._value(key, record.get(key)) for name, key in self._compared.items()}
        return row._replace(split=self._rules.split_of(values, f"the row with id {row.id}"))

    def _value(self, key: str, cell: Any) -> Any:
        if key in self._dates:
            return None if is_missing(cell) else self._dates[key].date(cell).replace(tzinfo=None)
        return typed(cell, self._marks[key] or ".")
