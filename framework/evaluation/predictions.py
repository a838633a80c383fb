"""Prediction files, with a row for each sample."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from PIL.Image import Image

from framework.data.processors.image_io import open_image
from framework.data.task_adapter import TaskAdapters
from framework.errors import ConfigError
from framework.targets.outputs import rows_of
from framework.utils.console import log
from framework.utils.files import replacing, spreadsheet_text, to_json

SUFFIXES = {"jsonl": ".jsonl", "csv": ".csv", "vqa": ".vqa.json"}


class PredictionWriter:
    def __init__(self, path: Path, format: str, tasks: TaskAdapters) -> None:
        self.path, self._format, self._tasks = path, format, tasks
        self._file: TextIO | None = None
        self._table: csv.DictWriter[str] | None = None
        self._results: dict[str, tuple[TextIO, str]] = {}  # Each file and its brackets, by the ending of its name.
        self._opened = ExitStack()
        self.rows = 0

    @contextmanager
    def open(self, writes: bool) -> Iterator[None]:
        if not writes:
            yield
            return
        with self._opened:
            self._file = self._create(self.path)
            yield
            for file, brackets in self._results.values():
                file.write(f"\n{brackets[1]}\n" if file.tell() else f"{brackets}\n")
            if self._format == "vqa":
                self._file.write("\n]\n")

    def add(self, ids: list[Any], predictions: Mapping[str, Any], task: str | None) -> None:
        for name, ending in self._tasks[task].result_files.items():
            self._write_results(f".{task}{ending}" if task else ending, predictions[name])
        predictions = self._tasks[task].without_results(predictions)
        columns: Mapping[str, Any] = {"id": ids, **({"task": [task] * len(ids)} if task else {}), **predictions} | {
            "id": ids
        }
        if self._format == "csv":
            shown = self._tasks[task].present(columns, "csv")
            # The parts of a mixture would each add other columns.
            columns = {name: values for name, values in shown.items() if not task or name in columns}
        elif self._format == "vqa":
            columns = {name: columns[name] for name in ("id", "label") if name in columns}
        write = {"jsonl": self._write_json_line, "csv": self._write_cells, "vqa": self._write_answer}[self._format]
        for row in rows_of(columns):
            write(row | {name: self._save(name, value) for name, value in row.items() if isinstance(value, Image)})
            self.rows += 1

    def _create(self, path: Path) -> TextIO:
        partial = self._opened.enter_context(replacing(path))
        return self._opened.enter_context(partial.open("w", encoding="utf-8", newline=""))

    def _write_results(self, ending: str, records: Sequence[Any]) -> None:
        """Lists join to one list, and dicts to one object."""
        is_object = isinstance(records[0], Mapping)
        if ending not in self._results:
            path = self.path.with_name(self.path.name.partition(".")[0] + ending)
            self._results[ending] = self._create(path), "{}" if is_object else "[]"
            log.info(f"Writing the results file {path}")
        file, brackets = self._results[ending]
        if is_object:
            lines = [f"{to_json(str(key))}: {to_json(value)}" for own in records for key, value in own.items()]
        else:
            lines = [to_json(record) for own in records for record in own]
        if lines:
            file.write((",\n" if file.tell() else f"{brackets[0]}\n") + ",\n".join(lines))

    def _save(self, column: str, picture: Image) -> str:
        """A picture, such as a mask, becomes a PNG file. Return its path from the folder of the prediction file."""
        path = self.path.with_name(self.path.name.partition(".")[0]) / column / f"{self.rows}.png"
        with replacing(path) as partial:
            picture.save(partial, "PNG")
        return path.relative_to(self.path.parent).as_posix()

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


def with_saved_pictures(row: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a row of a prediction file with the pictures that were saved in `folder` in place of their paths."""
    own = dict(row)
    for name, value in row.items():
        if isinstance(value, str) and re.fullmatch(rf"{folder.name}/{re.escape(name)}/[0-9]+\.png", value):
            with open_image(folder.parent / value) as picture:
                own[name] = picture.copy()
    return own


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return to_json(value) if isinstance(value, list | dict) else value
