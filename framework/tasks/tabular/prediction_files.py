"""Reading the rows that a trained model of a table is to predict."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Problems
from framework.data.formats.numbers import Value, is_missing
from framework.data.formats.records import FileOptions
from framework.tasks.tabular.blocks import Faults
from framework.tasks.tabular.column import Column, as_category
from framework.tasks.tabular.processor import TableProcessor
from framework.tasks.tabular.profile import Profile, profile_of
from framework.tasks.tabular.reading import InputReader, report
from framework.tasks.tabular.table_file import TableFile


def checked_rows(path: Path, table: TableProcessor) -> Iterator[tuple[Any, dict[str, Any]]]:
    """All rows are checked before the first is yielded. What the file leaves open is as in the training file."""
    problems, names = Problems("the rows"), [column.name for column in table.columns]
    profile = profile_of(file := TableFile(path, names, FileOptions()), None, problems)
    problems.raise_if_any(None)
    written = profile.as_written(table.columns, None, problems, or_as_trained=True)
    problems.raise_if_any(None)
    inputs = InputReader(table.columns, written, profile, _with_own_totals(written, profile))
    for block in file.blocks(problems):
        faults: Faults = {row: "it looks like a row of totals" for row, _ in inputs.totals_in(block)}
        inputs.read(block, faults)
        report(faults, block, file.layout.origin, problems)
    problems.raise_if_any(None)

    id_key = profile.find("id")
    for index, record in enumerate(chain.from_iterable(block.records() for block in file.blocks(problems))):
        row = {own.name: _plain(own, record.get(own.name), path.parent) for own in written}
        yield record.get(id_key) if id_key else index, row


def _with_own_totals(columns: Sequence[Column], profile: Profile) -> list[str]:
    """The columns in which such a word is a text, or a category that the model has learnt."""
    totals = {name: as_category(cell) for name, cell in profile.totals}
    return [own.name for own in columns if own.kind == "text" or totals.get(own.name) in own.values]


def _plain(column: Column, cell: Any, folder: Path) -> Any:
    """Return a cell in a form that does not depend on how this file writes it."""
    if column.width and is_missing(cell):
        return None
    if column.width:
        return Value(column.numbers(cell)[0]) if column.kind == "number" else column.date(cell).isoformat()
    is_path = column.kind in ("image", "audio") and isinstance(cell, str) and not is_missing(cell)
    return folder / cell.strip() if is_path else cell
