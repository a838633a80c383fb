"""From a file whose columns are known to the rows of its prepared table."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.columns import BAD_CELL, FIRST_ROWS, Columns, LabelsOf, Record
from framework.data.annotations.label_columns import TargetReader
from framework.data.annotations.prepared import as_batch
from framework.data.annotations.rows import LABEL_ROLES
from framework.data.annotations.split_rules import SplitRules, typed
from framework.data.checks.problems import Origin, Problems
from framework.data.formats.cells import as_id, as_split, folded
from framework.data.formats.layout import Layout
from framework.data.formats.numbers import is_missing
from framework.errors import SettingError, suggest
from framework.tasks.tabular.blocks import Block, Faults
from framework.tasks.tabular.column import Column
from framework.tasks.tabular.inputs import Inputs, read_inputs, read_numbers
from framework.tasks.tabular.profile import Profile


class InputReader:
    """Reads and checks a file's inputs, for training and for predictions alike."""

    def __init__(
        self, columns: Sequence[Column], written: Sequence[Column], profile: Profile, trusted: Collection[str]
    ) -> None:
        """`written` are the columns as this file has them. In a `trusted` one, 'Total' is a value like any other."""
        self._totals = {name: cell for name, cell in profile.totals if folded(name) not in map(folded, trusted)}
        self._keys = [column.name for column in written]
        self._columns = [
            own.model_copy(update={"name": usual.name}) for own, usual in zip(written, columns, strict=True)
        ]

    def totals_in(self, block: Block) -> Iterator[tuple[int, str]]:
        """Yield each row that looks like the totals of the others, with the column that says so."""
        for name, total in self._totals.items():
            is_total = np.array([isinstance(cell, str) and cell.strip() == total for cell in block[name].listed()])
            yield from ((row, name) for row in np.flatnonzero(is_total[block[name].codes]).tolist())

    def read(self, block: Block, faults: Faults) -> Inputs:
        return read_inputs(self._columns, self._keys, block, faults)


def report(faults: Faults, block: Block, origin: Origin, problems: Problems) -> None:
    for row in sorted(faults):
        problems.add(BAD_CELL, origin.at(int(block.places[row])), faults[row])


class RowReader:
    """Adds each row's id, target and split to its inputs."""

    def __init__(
        self, inputs: InputReader, roles: Columns, written: Sequence[Column], profile: Profile, rules: SplitRules
    ) -> None:
        self._inputs, self._roles, self._names = inputs, roles, list(profile.counts)
        self._rules, self._marks = rules, profile.decimal_marks
        self._dates = {column.name: column for column in written if column.kind == "date"}
        self._compared = {name: profile.find(name) or "" for name in rules.names}
        for name, found in self._compared.items():
            if not found:
                problem = f"{profile.name} has no column '{name}'. Put text in quotes."
                raise SettingError("dataset.splits", f"{problem} {suggest(name, map(folded, profile.counts))}")

    def batches(self, blocks: Iterator[Block], layout: Layout, problems: Problems) -> Iterator[pa.RecordBatch]:
        first, start, found = next(blocks), 0, self._roles.find(self._names)
        labels_of = self._roles.describe(first.records(FIRST_ROWS), self._names, found, layout, problems)
        for block in chain([first], blocks):
            faults: Faults = {}
            columns = {"place": block.places, "labels": _labels(block, labels_of, found, layout, faults)}
            columns["id"] = _ids(block, found.get("id"), start, faults)
            columns["split"] = _role(block, found.get("split"), as_split, faults)
            columns |= self._input_columns(block, faults)
            if self._compared:
                columns["split"] = self._splits(block, columns["id"], columns["split"], faults)
            report(faults, block, layout.origin, problems)
            batch, start = as_batch(columns), start + len(block)
            yield batch.filter(~np.isin(np.arange(len(block)), list(faults))) if faults else batch
        self._rules.check_all_met(layout.origin.name, problems)

    def _input_columns(self, block: Block, faults: Faults) -> dict[str, Any]:
        for row, name in self._inputs.totals_in(block):
            faults.setdefault(row, f"it looks like a row of totals. If it is a sample, name '{name}' in dataset.kinds")
        own: Faults = {}
        numbers, categories, others = self._inputs.read(block, own)
        for row, fault in own.items():
            faults.setdefault(row, f"{fault} (dataset.kinds or dataset.ignore reads the column otherwise)")
        size, count = len(block), len(categories)
        by_row = np.arange(size * count).reshape(count, size).T.ravel()
        flat = pa.concat_arrays([pa.array([], pa.string()), *categories]).take(by_row)
        return {"numbers": _lists(pa.array(numbers.ravel()), size), "categories": _lists(flat, size), **others}

    def _splits(self, block: Block, ids: Sequence[Any], given: list[str] | None, faults: Faults) -> list[str]:
        """The rules divide the rows that a split column leaves for training."""
        cells, splits, chosen = block.together(list(self._compared.values())), given or ["train"] * len(block), {}
        for row, code in enumerate(cells.codes.tolist()):
            if row in faults or splits[row] != "train":
                continue
            if code not in chosen:
                values = {name: self._value(key, cells.values[code][key]) for name, key in self._compared.items()}
                chosen[code] = self._rules.split_of(values, f"the row with id {ids[row]}")
            splits[row] = chosen[code]
        return splits

    def _value(self, key: str, cell: Any) -> Any:
        if key in self._dates:
            return None if is_missing(cell) else self._dates[key].date(cell).replace(tzinfo=None)
        try:
            return typed(cell, self._marks[key] or ".")
        except ValueError as error:
            raise SettingError("dataset.splits", f"cannot compare '{key}': {error}.") from None


def _role(block: Block, name: str | None, read: Any, faults: Faults) -> Any:
    return None if name is None else block[name].by_row(block[name].read(read, faults))


def _ids(block: Block, name: str | None, start: int, faults: Faults) -> Any:
    if name is None:
        return range(start, start + len(block))
    texts = block[name].texts
    if texts is not None and pc.all(pc.ascii_is_alnum(texts), skip_nulls=False).as_py():  # Nothing is to be stripped.
        return block[name].listed(block[name].codes)
    return _role(block, name, as_id, faults)


def _labels(block: Block, labels_of: LabelsOf, found: Record, layout: Layout, faults: Faults) -> Any:
    if isinstance(labels_of, TargetReader):
        return _targets(block, labels_of, faults)
    cells = block.together([name for role in LABEL_ROLES for name in layout.columns.get(role, ())])
    labels = cells.read(lambda record: labels_of(record, found), faults)
    return pa.array(labels, pa.list_(pa.string())).take(cells.codes)


def _targets(block: Block, reader: TargetReader, faults: Faults) -> pa.Array:
    names = list(reader.formats)
    values = np.hstack(
        [read_numbers(block[name], own, partial(reader.read, name), faults) for name, own in reader.formats.items()]
    )
    missing = np.isnan(values)
    for row in np.flatnonzero(missing.any(axis=1) & ~missing.all(axis=1)).tolist():
        faults.setdefault(row, f"it has some of the targets, and no '{names[missing[row].argmax()]}'")
    lists = _lists(pa.array(values.ravel()).cast(pa.string()), len(block))
    return pc.if_else(missing.all(axis=1), None, lists)


def _lists(flat: pa.Array, rows: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * (len(flat) // rows), flat)
