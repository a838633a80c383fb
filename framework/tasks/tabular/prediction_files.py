"""Predictions for each row of a file, with a model of a table."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Problems
from framework.data.formats.numbers import Value, is_missing
from framework.data.formats.records import FileOptions
from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.tasks.tabular.blocks import Faults
from framework.tasks.tabular.column import Column, as_category
from framework.tasks.tabular.processor import TableProcessor
from framework.tasks.tabular.profile import Profile, profile_of
from framework.tasks.tabular.reading import InputReader, report
from framework.tasks.tabular.table_file import TableFile

_ROWS_AT_ONCE = 64


def predict_file(model: TrainedModel, path: Path, task: str | None) -> Iterator[dict[str, Any]]:
    """All rows are checked before the first is predicted. What the file leaves open is as in the training file."""
    if not isinstance(table := model._processors_of(task).get("row"), TableProcessor):
        raise ConfigError("--file is for a model of dataset=table. For others, use train with run_type=predict.")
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
    records = enumerate(chain.from_iterable(block.records() for block in file.blocks(problems)))
    while chunk := list(islice(records, _ROWS_AT_ONCE)):
        rows = [{own.name: _plain(own, record.get(own.name), path.parent) for own in written} for _, record in chunk]
        for (index, record), prediction in zip(chunk, model.predict_batch(rows, task), strict=True):
            yield {"id": record.get(id_key) if id_key else index} | prediction


def _with_own_totals(columns: Sequence[Column], profile: Profile) -> list[str]:
    """The columns in which such a word is a text, or a category that the model has learnt."""
    totals = {name: as_category(cell) for name, cell in profile.totals}
    return [own.name for own in columns if own.kind == "text" or totals.get(own.name) in own.values]


def _plain(column: Column, cell: Any, folder: Path) -> Any:
    """In a form that does not depend on how this file writes it."""
    if column.width and is_missing(cell):
        return None
    if column.width:
        return Value(column.numbers(cell)[0]) if column.kind == "number" else column.date(cell).isoformat()
    is_path = column.kind in ("image", "audio") and isinstance(cell, str) and not is_missing(cell)
    return folder / cell.strip() if is_path else cell
