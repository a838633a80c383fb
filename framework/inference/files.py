"""Predictions for each row of a file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from framework.contracts import Column
from framework.data.annotations.columns import NO_LABELS, Columns
from framework.data.annotations.label_columns import LabelReader
from framework.data.annotations.pairs import with_nlvr2_images
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import BAD_ROW, read_value
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout
from framework.data.formats.records import read_records
from framework.errors import abridge
from framework.inference.model import TrainedModel

_ROWS_AT_ONCE = 64


def predict_file(model: TrainedModel, path: Path, generation: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    task = model.task
    rows = iter(task.own.read_file(path)) if task.has("read_file") else _checked_rows(path, task.inputs)
    while chunk := list(islice(rows, _ROWS_AT_ONCE)):
        predictions = model.predict_batch([sample for _, sample in chunk], generation=generation)
        yield from ({"id": identity} | row for (identity, _), row in zip(chunk, predictions, strict=True))


def _checked_rows(path: Path, columns: Mapping[str, Column]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """All rows are checked before the first is yielded."""
    problems, layout = Problems("the rows"), Layout(Origin(str(path)))
    names = {folded(name): name for name in ("id", *columns)}
    is_pair = bool(columns.keys() & {"text_pair", "image_pair"})

    @lru_cache(64)
    def find(header: tuple[str, ...]) -> dict[str, str]:
        """The columns of a pair may have the names that they may have in training, such as `premise`."""
        roles = Columns(NO_LABELS, columns, LabelReader("", (), ())).find(header) if is_pair else {}
        own = {names[folded(key)]: key for key in header if folded(key) in names}
        return own | {role: key for role, key in roles.items() if role in columns}

    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        records = read_records(path, lambda header: len(find(tuple(header))), None, layout, problems)
        for place, record in with_nlvr2_images(records, path.parent) if "image_pair" in columns else records:
            yield place, {name: record[key] for name, key in find(tuple(record)).items()}

    for place, cells in rows():
        try:
            if not (present := cells.keys() & columns.keys()):
                raise ValueError(f"it has none of the model's inputs, {abridge(columns)}")
            for name in present:
                read_value(name, columns[name], cells[name], path.parent)
        except ValueError as error:
            problems.add(BAD_ROW, layout.origin.at(place), str(error))
    problems.raise_if_any(None)
    # The model reads and checks each value itself, and it may decode an image in a way of its own.
    plain = {name: Column("file") if own.kind == "image" else replace(own, check=None) for name, own in columns.items()}
    for index, (_, cells) in enumerate(rows()):
        sample = {name: read_value(name, own, cells[name], path.parent) for name, own in plain.items() if name in cells}
        yield cells.get("id", index), sample
