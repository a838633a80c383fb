"""Predictions for each row of a file, with a model of a table."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Origin, Problems
from framework.data.tables.columns import BAD_CELL
from framework.data.tables.numbers import Value, is_missing
from framework.data.tables.rows import Layout
from framework.data.tabular.column import Column, read_cells
from framework.data.tabular.processor import TableProcessor
from framework.data.tabular.profile import profile_of, read_table
from framework.errors import ConfigError
from framework.inference.model import TrainedModel

_ROWS_AT_ONCE = 64


def predict_file(model: TrainedModel, path: Path, task: str | None) -> Iterator[dict[str, Any]]:
    """All rows are checked before the first is predicted. What the file leaves open is as in the training file."""
    if not isinstance(table := model._processors_of(task).get("row"), TableProcessor):
        raise ConfigError("--file is for a model of dataset=table. For others, use train with run_type=predict.")
    problems, names = Problems("the rows"), [column.name for column in table.columns]
    profile = profile_of(path, names, None, None, problems)
    problems.raise_if_any(None)
    written = profile.as_written(table.columns, None, problems, or_as_trained=True)
    problems.raise_if_any(None)

    def rows() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        layout, id_key = Layout(Origin(str(path))), profile.find("id")
        for index, (place, record) in enumerate(read_table(path, names, None, layout, problems)):
            try:
                read_cells(written, cells := [record.get(column.name) for column in written])
            except ValueError as error:
                problems.add(BAD_CELL, layout.origin.at(place), str(error))
                continue
            plain = (_plain(column, cell, path.parent) for column, cell in zip(written, cells, strict=True))
            yield {"id": record.get(id_key) if id_key else index}, dict(zip(names, plain, strict=True))

    for _ in rows():
        pass
    problems.raise_if_any(None)
    checked = rows()
    while chunk := list(islice(checked, _ROWS_AT_ONCE)):
        predictions = model.predict_batch([row for _, row in chunk], task)
        yield from (own | prediction for (own, _), prediction in zip(chunk, predictions, strict=True))


def _plain(column: Column, cell: Any, folder: Path) -> Any:
    """In a form that does not depend on how this file writes it."""
    if column.width and is_missing(cell):
        return None
    if column.width:
        return Value(column.numbers(cell)[0]) if column.kind == "number" else column.date(cell).isoformat()
    is_path = column.kind in ("image", "audio") and isinstance(cell, str) and not is_missing(cell)
    return folder / cell.strip() if is_path else cell
