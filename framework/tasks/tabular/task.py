"""The tasks of tables, whose inputs are the columns of a row."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.contracts import Batch, Column, ColumnKind, Columns
from framework.data.processors.base import collate
from framework.inference.export.examples import example_image, example_sound, example_text
from framework.inference.model import TrainedModel
from framework.tasks.classification.task import Classification
from framework.tasks.common.task import ScoringTask
from framework.tasks.regression.task import Regression
from framework.tasks.tabular.prediction_files import checked_rows
from framework.tasks.tabular.processor import CLIP, TableProcessor

_FILES: dict[str, ColumnKind] = {"image": "image", "audio": "audio"}


class _TableInputs(ScoringTask):
    script_functions = "tasks/tabular/example.py.template"

    @property
    def _table(self) -> TableProcessor:
        table: TableProcessor = self.processors["row"]
        return table

    @property
    def columns(self) -> dict[str, Column]:
        return {column.name: Column(_FILES.get(column.kind, "value")) for column in self._table.columns}

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        items = [self._table(sample) for sample in samples]
        for item in items:
            for name, value in item.pop("inputs").items():
                item |= self.processors[name](value)
        return collate(items, self.processors.values())

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        """A row may spell a column's name otherwise, and its processor has already named any that is missing."""
        return self.decode(model.run(model.batch(samples)), {"id": samples})

    def read_file(self, path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
        return checked_rows(path, self._table)

    def example(self, size: int) -> dict[str, Any]:
        return {column.name: _example_cell(column, size) for column in self._table.columns}

    def script_settings(self, folder: Path) -> dict[str, Any]:
        settings = super().script_settings(folder)
        return settings | {"row": settings["row"] | {"clip": CLIP}}

    def script_reads(self, settings: Mapping[str, Any]) -> bool:
        is_plain = all(column.kind in ("number", "category") for column in self._table.columns)
        return is_plain and len(settings) == 1 and type(self._table) is TableProcessor

    def script_arguments(self, sample: Mapping[str, Any]) -> list[str]:
        return [json.dumps(sample)]


class TabularClassification(_TableInputs, Classification):
    """Predicts classes from the columns of a table's row.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """


class TabularRegression(_TableInputs, Regression):
    """Predicts real numbers from the columns of a table's row.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """


def _example_cell(column: Any, size: int) -> Any:
    match column.kind:
        case "number":
            if np.random.random() < 0.1:
                return None
            value = column.centres[0] + column.scales[0] * np.random.normal()
            return f"{value:.4%}".replace(".", column.decimal) if column.unit == "%" else value
        case "date":
            return f"20{np.random.randint(10, 30)}-0{np.random.randint(1, 10)}-{np.random.randint(13, 29)}"
        case "category":
            return str(np.random.choice([*column.values, ""]))
        case "text":
            return example_text(size)
    return example_image() if column.kind == "image" else example_sound(size)
