"""Prediction files, with a row for each sample."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from framework.errors import ConfigError
from framework.targets.kinds import info_of, kind_of
from framework.targets.outputs import rows_of
from framework.utils.files import replacing, spreadsheet_text, to_json

SUFFIXES = {"jsonl": ".jsonl", "csv": ".csv", "vqa": ".vqa.json"}
_MOST_CLASS_COLUMNS = 100


class PredictionWriter:
    def __init__(self, path: Path, format: str, info: Mapping[str, Any]) -> None:
        self.path, self._format, self._info = path, format, info
        self._file: TextIO | None = None
        self._table: csv.DictWriter[str] | None = None
        self.rows = 0

    @contextmanager
    def open(self, writes: bool) -> Iterator[None]:
        if not writes:
            yield
            return
        with replacing(self.path) as partial, partial.open("w", encoding="utf-8", newline="") as self._file:
            yield
            if self._format == "vqa":
                self._file.write("\n]\n")

    def add(self, ids: list[Any], outputs: Mapping[str, Any], task: str | None) -> None:
        chosen = kind_of(info_of(self._info, task)).decode(outputs.get("scores"))
        columns = {"id": ids, **({"task": [task] * len(ids)} if task else {}), **chosen}
        rest = {name: values for name, values in outputs.items() if name != "id"}
        if self._format == "csv" and chosen:
            rest |= self._class_columns(rest.pop("scores"))
        write = {"jsonl": self._write_json_line, "csv": self._write_cells, "vqa": self._write_answer}[self._format]
        for row in rows_of(columns if self._format == "vqa" else columns | rest):
            write(row)
            self.rows += 1

    def _class_columns(self, scores: Any) -> dict[str, Any]:
        """Not in a mixture, whose tasks would each need other columns."""
        if scores.shape[1] > _MOST_CLASS_COLUMNS or "tasks" in self._info:
            return {}
        return {f"p({name})": column for name, column in kind_of(self._info).probabilities(scores).items()}

    def _write_json_line(self, row: dict[str, Any]) -> None:
        assert self._file
        self._file.write(to_json(row) + "\n")

    def _write_cells(self, row: dict[str, Any]) -> None:
        assert self._file
        if self._table is None:
            self._table = csv.DictWriter(self._file, list(row))
            self._table.writeheader()
        if row.keys() - self._table.fieldnames:
            raise ConfigError("prediction.format: these predictions do not all have the same columns. Use jsonl.")
        self._table.writerow({name: _cell(value) for name, value in row.items()})

    def _write_answer(self, row: dict[str, Any]) -> None:
        assert self._file
        if "label" not in row:
            raise ConfigError("prediction.format: vqa needs one named class for each sample. Use jsonl or csv.")
        # The challenge's server wants numbers, and a CSV's ids are text.
        is_number = isinstance(row["id"], str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", row["id"])
        answer = {"question_id": int(row["id"]) if is_number else row["id"], "answer": row["label"]}
        self._file.write((",\n" if self.rows else "[\n") + to_json(answer))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return to_json(value) if isinstance(value, list | dict) else value
