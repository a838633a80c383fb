"""Files with a row for each sample, whose columns a task declares."""

import base64
import inspect
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from framework.config.run_hash import digest
from framework.contracts import Batch, Column, Sample
from framework.data.annotations.cache import Cache
from framework.data.annotations.from_tables import FromTables
from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLITS, Fraction, check_fractions
from framework.data.checks.problems import Kind, Problems
from framework.data.column_values import BAD_ROW, FILE_KINDS, read_value
from framework.data.folds import FoldCount, FoldNumber, SplitBy
from framework.data.formats.cells import as_file, as_id, as_split, folded
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import read_records
from framework.data.processors.audio_io import Part
from framework.data.remote import copies
from framework.data.task_adapter import TaskAdapter
from framework.errors import DataError, SettingError, abridge, suggest
from framework.run_folder.fingerprint import Listed

MISSING_COLUMN = Kind("Missing columns", "Rename yours, or name it as in dataset.columns.NAME=yours.")
NOT_ENCODED = Kind(
    "Held-out rows that the task cannot encode",
    "They may hold a value, such as a class, that no training row has. Let encode() handle it, or correct the rows.",
)
_BYTES = "$base64"  # JSON has no bytes, and a cell of Parquet may hold a whole file.


@dataclass(kw_only=True, eq=False)
class Rows(FromTables):
    """Reads the columns that a task declares from JSONL, JSON, CSV, TSV, Parquet or Excel.

    Args:
        task: The task, as a component with a `_target_`.
        train: The training file. A column `split` may assign its rows to train, val and test.
        val: The validation file. Without one, `val_fraction` of the training rows are held out.
        test: The test file. If `train` is the only file, `test_fraction` of its rows are held out.
        root: The folder or URL from which these paths start.
        files: The folder from which the paths in the rows start. By default, it is each file's own folder.
        columns: For each of the task's columns, or `id` or `split`, its name in the files, where that differs.
        val_fraction: The share of rows that is held out for validation.
        test_fraction: The share of rows that is held out for the test.
        folds: The number of folds, for cross-validation.
        fold: The fold that validates, from 0.
        split_by: With `content`, rows whose inputs are copies stay in one split. With `id`, files count by name.
        check_overlap: Whether to refuse a held-out file of which much is also in the training file.
        data_dir: The folder for prepared data, which Lockstep fills in.
    """

    task: Any
    train: str | None
    val: str | None = None
    test: str | None = None
    root: str = "."
    files: str | None = None
    columns: dict[str, str | None] = field(default_factory=dict)
    val_fraction: Fraction = 0.1
    test_fraction: Fraction = 0.1
    folds: FoldCount = None
    fold: FoldNumber = None
    split_by: SplitBy = "content"
    check_overlap: bool = True
    data_dir: str

    def __post_init__(self) -> None:
        check_fractions(self.val_fraction, self.test_fraction)
        self._task = TaskAdapter(self.task)
        self._task.require("encode")
        known = ["id", "split", *self._task.columns]
        if unknown := sorted(self.columns.keys() - set(known)):
            raise ValueError(f"the task has no column '{unknown[0]}'. {suggest(unknown[0], known)}")
        self._names = {name: own for name in known if (own := self.columns.get(name, name))}
        # The first image and the first sound get the prepared table's own checks, and decide which rows are copies.
        inputs = self._task.inputs.items()
        self._media: dict[str, str] = {
            own.kind: name for name, own in reversed(inputs) if own.kind in ("image", "audio")
        }

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        """Yield each line's number and its cells by name. A subclass reads another format here, such as CoNLL."""
        wanted = set(map(folded, self._names.values()))
        return read_records(path, lambda header: len(wanted & set(map(folded, header))), None, layout, problems)

    def learn(self, rows: "RowSamples") -> Mapping[str, Any]:
        """Return the values of `info()`, from the training rows or, in a baseline that has none, from the first file's.

        A subclass may also read `rows.split.table`, which has the whole file's rows and its `layout`.
        """
        return self._task.info(rows.without_files())

    def make_task(self, info: dict[str, Any]) -> Any:
        return self.task

    def sources(self) -> dict[str, Source]:
        return {split: self._source(split) for split in SPLITS if getattr(self, split)}

    def prepare_data(self) -> None:
        names = (getattr(self, split) or self.train for split in self.needed_splits)
        copies.fetch(self.data_dir, self.root, *filter(None, names))
        problems = Problems("the rows")
        self._tables = {name: self._cache.prepare(self._sources[name], problems) for name in self._source_splits}
        if all(len(table) for table in self._tables.values()):
            try:
                self._learn()
            except SettingError:
                problems.raise_if_any(self._problems_file)  # The rows that could not be read may be the cause.
                raise
            for name, table in self._tables.items():
                self._check_rows(name, self._samples(name, Split(table)), problems)
        problems.raise_if_any(self._problems_file)
        if self.run_type == "train":
            self._remember_training_rows()

    def load(self, split: str) -> "RowSamples | None":
        self._learn()
        rows = self._split(split)
        return None if rows is None else self._samples(self._source_split(split), rows, self.augments(split))

    def info(self) -> dict[str, Any]:
        return self._learn()

    def collate(self, items: Sequence[Any]) -> Batch:
        return self._task.collate(items)

    def data_files(self) -> list[Any]:
        files: list[Any] = [path for name in self._source_splits for path in self._sources[name].files]
        for name, table in self._tables.items():
            if paths := self._samples(name, Split(table)).paths():
                files.append(Listed(self._sources[name].images, paths))
        return files

    def _learn(self) -> dict[str, Any]:
        """An evaluation that loads one split has built the task with the values that training found."""
        if not hasattr(self, "_info"):
            first = next(iter(self._sources))
            rows = self._split(first) if len(self.needed_splits) > 1 else None
            self._info = {} if rows is None else dict(self.learn(self._samples(first, rows)))
        return self._info

    @cached_property
    def _cache(self) -> Cache:
        image = self._task.columns.get(self._media.get("image", ""))
        return Cache(self.data_dir, self._media, image.max_value if image else None)

    def _samples(self, source: str, rows: Split, augments: bool = False) -> "RowSamples":
        return RowSamples(rows, self._task, self._sources[source].images, self._media, augments)

    def _source(self, split: str) -> Source:
        path = copies.local_path(self.data_dir, self.root, getattr(self, split))
        folder = copies.local_path(self.data_dir, self.root, self.files) if self.files else path.parent
        declared = {name: [own.kind, own.target] for name, own in self._task.columns.items()}
        options = {"names": self._names, "columns": declared, "trains": split == "train", "code": self._code}

        def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
            return self._rows(self.records(path, layout, problems), split, layout, problems)

        return Source(str(path), read, [path], folder, folder, options)

    @cached_property
    def _code(self) -> list[int]:
        """A change to the code that reads and checks the rows makes the prepared ones stale."""
        checksums = []
        for kind in (type(self), type(self.task)):
            with suppress(TypeError, OSError):  # A class from a notebook has no file.
                checksums.append(zlib.crc32(Path(inspect.getfile(kind)).read_bytes()))
        return checksums

    def _rows(self, records: Records, source: str, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        targets = [name for name, column in self._task.columns.items() if column.target]
        labelled = {"train": True}  # By split. Its first row says whether any other has targets.
        for index, (place, record) in enumerate(records):
            present = {folded(str(name)): cell for name, cell in record.items()}
            cells = {name: present[folded(own)] for name, own in self._names.items() if folded(own) in present}
            try:
                split = as_split(cells["split"]) if "split" in cells and source == "train" else None
                has_targets = any(cells.get(name) not in (None, "") for name in targets)
                wanted = self._task.columns if labelled.setdefault(split or source, has_targets) else self._task.inputs
                if missing := [repr(self._names.get(name, name)) for name in wanted if name not in cells]:
                    problems.add(
                        MISSING_COLUMN, layout.origin.at(place), f"no {abridge(missing)}, only {abridge(record)}"
                    )
                elif has_targets and not labelled[split or source]:
                    raise ValueError("it has a target, and the first row of its split has none")
                else:
                    identity = as_id(cells["id"]) if "id" in cells else index
                    yield self._row(place, identity, {name: cells[name] for name in wanted}, split)
            except ValueError as error:
                problems.add(BAD_ROW, layout.origin.at(place), str(error))

    def _row(self, place: int, identity: str | int, cells: dict[str, Any], split: str | None) -> AnnotatedRow:
        """Cells are kept as the file has them. The column's check runs again whenever one is read."""
        media: dict[str, Any] = {kind: as_file(cells.pop(name), f"'{name}'") for kind, name in self._media.items()}
        for name, cell in cells.items():
            if (column := self._task.columns[name]).kind not in FILE_KINDS:
                read_value(name, column, cell)
        inputs = [cell for name, cell in cells.items() if name in self._task.inputs]
        content = _to_json(inputs) if inputs else None
        return AnnotatedRow(place, identity, text=content, split=split, cells=_to_json(cells), **media)

    def _check_rows(self, source: str, samples: "RowSamples", problems: Problems) -> None:
        """Open each row's files, and let the task compare its values. A table that has passed is not checked again."""
        columns, table = self._task.columns.items(), samples.split.table
        checks_files = any(
            own.kind in FILE_KINDS and (own.check or name not in self._media.values()) for name, own in columns
        )
        settings = {name: own for name, own in getattr(self.task, "__dict__", {}).items() if _is_plain(own)}
        passed = table.path.with_suffix(f".{digest(repr([settings, self._info]))}.checked")
        if passed.exists():
            return
        for row in range(len(samples)) if checks_files or self._task.has("check") else ():
            try:
                sample = samples.read(row)
                if self._task.has("check"):
                    self.task.check(sample)
            except ValueError as error:
                if not problems.has_place(table.place_of(row)):
                    problems.add(BAD_ROW, table.place_of(row), str(error))
        if self._task.has("info") and not problems:
            self._check_held_out(source, problems)
        if not problems and table.path.exists():
            with suppress(OSError):
                passed.touch()

    def _check_held_out(self, source: str, problems: Problems) -> None:
        """The task has learnt from the training rows alone, and a test row would fail only after the last epoch."""
        if "train" in self.needed_splits and (train := self._split("train")):
            self._samples("train", train)[0]  # If no row can be encoded, the task's own traceback helps most.
        for split in self.needed_splits:
            if split == "train" or self._source_split(split) != source or not (rows := self._split(split)):
                continue
            samples = self._samples(source, rows)
            for index, row in enumerate(rows.rows):
                try:
                    samples[index]
                except (LookupError, ValueError) as error:
                    problems.add(NOT_ENCODED, rows.table.place_of(int(row)), f"{type(error).__name__}: {error}")


@dataclass
class RowSamples(Dataset[dict[str, Any]]):
    split: Split
    task: TaskAdapter
    folder: Path
    media: Mapping[str, str]  # By a column of the prepared table, the name of the task's column that it holds.
    augments: bool

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.task.encode(self.sample(index)), "id": self.split.table.id_of(int(self.split.rows[index]))}

    @cached_property
    def has_targets(self) -> bool:
        return bool(len(self)) and self._cells(0).keys() >= self.task.columns.keys()

    def sample(self, index: int) -> Sample:
        """What the task encodes and draws."""
        try:
            sample = self.read(index)
        except ValueError as error:
            raise DataError(f"{self.split.table.place_of(int(self.split.rows[index]))}: {error}.") from None
        return self.task.augment(sample) if self.augments else sample

    def read(self, index: int) -> Sample:
        cells = self._cells(index).items()
        return {name: read_value(name, self.task.columns[name], cell, self.folder) for name, cell in cells}

    def sound(self, index: int) -> Part:
        """Return the first sound of a row that has one, or the part of it that the row names."""
        name, part = self.media["audio"], self.split.table.cell("part", int(self.split.rows[index]))
        return Part(read_value(name, Column("audio"), self._cells(index)[name], self.folder), *part or ())

    def cells_to_show(self, index: int) -> dict[str, Any]:
        """The inputs that are no files, for the report."""
        shown = [name for name, column in self.task.inputs.items() if column.kind not in FILE_KINDS]
        return {name: cell for name, cell in self._cells(index).items() if name in shown}

    def without_files(self) -> Iterator[Sample]:
        columns = {name: column for name, column in self.task.columns.items() if column.kind not in FILE_KINDS}
        for index in range(len(self)):
            cells = self._cells(index).items()
            yield {name: read_value(name, columns[name], cell) for name, cell in cells if name in columns}

    def paths(self) -> list[str]:
        """Return the paths of the files that the rows name."""
        names = [name for name, column in self.task.columns.items() if column.kind in FILE_KINDS]
        found: dict[str, None] = {}
        for cells in map(self._cells, range(len(self)) if names else ()):
            for name in cells.keys() & names:
                cell, is_list = cells[name], self.task.columns[name].kind == "images"
                listed = (json.loads(cell) if isinstance(cell, str) else cell) if is_list else [cell]
                found |= {path: None for one in listed if isinstance(path := as_file(one, name), str)}
        return sorted(found)

    def _cells(self, index: int) -> dict[str, Any]:
        table, row = self.split.table, int(self.split.rows[index])
        files = {name: table.cell(kind, row) or table.cell(f"{kind}_bytes", row) for kind, name in self.media.items()}
        cells: dict[str, Any] = json.loads(table.cell("cells", row), object_hook=_with_bytes)
        return files | cells


def _to_json(value: Any) -> str:
    def other(cell: Any) -> Any:
        return {_BYTES: base64.b64encode(cell).decode()} if isinstance(cell, bytes) else str(cell)

    return json.dumps(value, default=other)


def _with_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[_BYTES]) if value.keys() == {_BYTES} else value


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float | list | tuple | dict)
