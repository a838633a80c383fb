"""From a file whose columns are known to its rows."""

from collections.abc import Sequence
from typing import Any

from framework.data.tables.cells import folded
from framework.data.tables.columns import Record
from framework.data.tables.numbers import Decimal, is_missing
from framework.data.tables.rows import Row
from framework.data.tables.split_rules import SplitRules, typed
from framework.data.tabular.column import Column, read_cells
from framework.data.tabular.profile import Profile
from framework.errors import SettingError, suggest


class RowFinisher:
    """Adds a record's inputs to a row that has its id and its target."""

    def __init__(
        self,
        columns: Sequence[Column],
        written: Sequence[Column],
        profile: Profile,
        rules: SplitRules,
        decimal: Decimal | None,
    ) -> None:
        """`written` are the columns as this file has them."""
        self._keys = [column.name for column in written]
        self._columns = [
            own.model_copy(update={"name": usual.name}) for own, usual in zip(written, columns, strict=True)
        ]
        self._rules, self._marks = rules, profile.decimal_marks(decimal) if rules.names else {}
        self._dates = {column.name: column for column in written if column.kind == "date"}
        self._compared = {name: profile.find(name) or "" for name in rules.names}
        for name in (name for name, found in self._compared.items() if not found):
            advice = suggest(name, map(folded, profile.counts))
            raise SettingError("dataset.splits", f"{profile.name} has no column '{name}'. Put text in quotes. {advice}")

    def __call__(self, row: Row, record: Record) -> Row:
        numbers, categories, inputs = read_cells(self._columns, [record.get(key) for key in self._keys])
        files = [inputs.get(role) for role in ("image", "audio")]
        subject = next((file for file in files if isinstance(file, str)), str(row.id))
        row = row._replace(numbers=numbers, categories=categories, subject=subject, **inputs)
        if not self._compared or row.split not in (None, "train"):
            return row
        values = {name: self._value(key, record.get(key)) for name, key in self._compared.items()}
        return row._replace(split=self._rules.split_of(values))

    def _value(self, key: str, cell: Any) -> Any:
        if key in self._dates and not is_missing(cell):
            return self._dates[key].date(cell).isoformat(" ").removesuffix(" 00:00:00")
        return typed(cell, self._marks[key] or ".")
