"""A table in which one column is predicted from the others."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from framework.config.run_hash import full_digest
from framework.config.tree import as_list
from framework.data.annotations import checks
from framework.data.annotations.cache import stamp
from framework.data.annotations.columns import Columns
from framework.data.annotations.named_columns import NamedColumns
from framework.data.annotations.prepared import VERSION
from framework.data.annotations.rows import Source
from framework.data.annotations.samples import Samples
from framework.data.annotations.split_rules import Rules, SplitRules
from framework.data.builder import ANYTHING
from framework.data.checks import labels
from framework.data.checks.problems import Problems
from framework.data.datasets.annotations import Annotations
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout
from framework.errors import SettingError, abridge, suggest
from framework.tasks.tabular import doubts, notes, trained
from framework.tasks.tabular.column import Column, ColumnKind
from framework.tasks.tabular.kinds import Guess, choose_columns
from framework.tasks.tabular.processor import TableProcessor, fitted
from framework.tasks.tabular.profile import Profile, profile_of
from framework.tasks.tabular.reading import InputReader, RowReader
from framework.tasks.tabular.table_file import TableFile
from framework.tasks.tabular.task import TabularClassification, TabularRegression
from framework.utils.files import write_text


class TableSamples(Samples):
    table_columns: list[Column]

    def cells_to_show(self, index: int) -> dict[str, Any]:
        """Return a row's inputs, for the report. A date is kept as several numbers, and is left out."""
        table, row, cells = self.split.table, int(self.split.rows[index]), {}
        numbers, categories = (iter(table.cell(name, row) or ()) for name in ("numbers", "categories"))
        for column in self.table_columns:
            own = [next(numbers) for _ in range(column.width)]
            if column.kind in ("number", "category"):
                cells[column.name] = own[0] if own else next(categories)
        return cells


@dataclass(kw_only=True, eq=False)
class Table(Annotations):
    """Reads a table in which the target is predicted from all other columns.

    Args:
        target: The column to predict, or a list of columns of numbers.
        ignore: The columns that are no inputs.
        kinds: The kind of each column that was not recognised rightly, such as `{zip: category}`.
        splits: A rule for each held-out split, such as `{test: id % 5 == 0}`.
        day_first: Whether `03/04/2020` is in April. Set it only if no date in the file shows that.
        resist_outliers: Whether a column that mostly holds one value is scaled without its outliers.
        table_columns: The columns of a trained run. Lockstep fills it in.
    """

    train: str  # The columns are learnt from it, so no evaluation can do without.
    target: str | list[str]
    ignore: str | list[str] = field(default_factory=list)
    kinds: dict[str, ColumnKind] = field(default_factory=dict)
    splits: Rules = field(default_factory=dict)
    day_first: bool | None = None
    resist_outliers: bool = True
    table_columns: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if roles := self.columns.keys() - {"id", "split", "labels"}:
            raise ValueError(f"columns.{min(roles)} is not for a table. See target and kinds.")
        super().__post_init__()
        SplitRules(self.splits)
        if split := next((split for split, rule in self.splits.items() if rule and getattr(self, split)), None):
            raise ValueError(f"both splits.{split} and {split} choose the {split} split. Set one to null.")
        self._opened: dict[Path, tuple[TableFile, Profile]] = {}

    @property
    def reads_all(self) -> bool:
        return ANYTHING in self.model_needs or not (self.required_inputs or "row" in self.model_needs)

    def prepare_data(self) -> None:
        self._fetch()
        if lacking := set(self.required_inputs) - {column.kind for column in self._found}:
            name = min(lacking)
            raise SettingError("model", f"it reads {name}, and no column was found to hold that. See dataset.kinds.")
        NamedColumns.prepare_data(self)
        self._opened.clear()
        self.processors()  # This fits the columns, for the other ranks to find.
        if self.run_type == "train" and self.check_columns:
            self._check_inputs()

    def processors(self) -> dict[str, Any]:
        return super().processors() | {"row": self._processor}

    def info(self) -> dict[str, Any]:
        return super().info() | {"table_columns": self._processor.export_arguments()["columns"]}

    def make_task(self, info: dict[str, Any]) -> Any:
        return (TabularRegression if info.get("real_targets") else TabularClassification)(info, self.processors())

    def _samples(self, split: str, *arguments: Any) -> Samples:
        samples = TableSamples(*arguments)
        samples.table_columns = self._processor.columns
        samples.columns = self._processor.encode(samples.split) if len(samples) else {}
        return samples

    def _column_notes(self) -> list[str]:
        return list(notes.summary(self._processor.columns, self._tables[self._source_splits[0]].layout))

    def _columns(self, **more: str) -> Columns:
        is_list = isinstance(self.target, list) and len(self.target) > 1 and not self._wants_numbers
        role = "labels" if is_list or "labels" in self.columns else "label"
        target = self._targets_named if len(self._targets_named) > 1 else self._targets_named[0]
        released = {*map(folded, self.kinds)} & {"id", "split"} | {*map(folded, as_list(self.ignore))} & {"split"}
        named: Any = {**dict.fromkeys(("image", "features", "text", *released)), role: target} | self.columns
        return Columns(named, [], self._label_reader, needs_input=False)

    @property
    def _targets_named(self) -> list[str]:
        if not (names := as_list(self.target)):
            raise ValueError("target names no column.")
        return names

    @property
    def _label_column(self) -> str:
        return abridge(map(repr, self._targets_named))

    def _source(self, path: Path) -> Source:
        usual, inputs = super()._source(path), [own.model_dump(include={"name", "kind", "unit"}) for own in self._found]
        rules = self.splits if path == self._path(self.train) else {}

        def read(layout: Layout, problems: Problems) -> Iterator[pa.RecordBatch]:
            before, (file, profile) = len(problems), self._open(path, problems)
            if not profile.counts:
                return
            written = profile.as_written(self._found, self.day_first, problems, self._is_trained)
            if len(problems) > before:
                return
            columns, layout.origin, layout.separator = self._columns(), file.layout.origin, profile.separator
            if mark := profile.decimal_marks.get(profile.find(self._targets_named[0]) or ""):
                columns.use_decimal(mark if len(self._targets_named) == 1 else self.decimal)
            cells = InputReader(self._found, written, profile, self.kinds)
            reader = RowReader(cells, columns, written, profile, SplitRules(rules))
            yield from reader.batches(file.blocks(problems), layout, problems)

        own = {"inputs": inputs, "target": self.target, "splits": rules, "day_first": self.day_first}
        return replace(usual, read=read, options=usual.options | own, in_batches=True)

    def _open(self, path: Path, problems: Problems) -> tuple[TableFile, Profile]:
        if path not in self._opened:
            found = (column.name for column in vars(self).get("_found", ()))  # None yet, for the training file.
            known = [*self._targets_named, *self.kinds, *as_list(self.ignore), *found]
            file = TableFile(path, known, self._file_options)
            self._opened[path] = file, profile_of(file, self.decimal, problems)
        return self._opened[path]

    @cached_property
    def _found(self) -> list[Column]:
        found = [column for own in self._guesses["columns"] if self._reads(column := Column(**own))]
        theirs = [Column(**own) for own in self.table_columns or ()]
        return trained.as_trained(found, theirs, self._targets_named) if theirs else found

    @property
    def _is_trained(self) -> bool:
        """A run that only starts from a trained one finds its own columns, and compares them."""
        return self.table_columns is not None and self.run_type != "train"

    def _reads(self, column: Column) -> bool:
        return self.reads_all or self._is_trained or column.input in self.model_needs

    @cached_property
    def _guesses(self) -> dict[str, Any]:
        """The preparing rank makes them, and the others find them."""
        if self._is_trained:
            return {"columns": self.table_columns, "doubts": {}}
        path = self._path(self.train)
        keys = ("target", "ignore", "kinds", "columns", "_file_options", "decimal", "day_first")
        about = [VERSION, stamp(path), *(getattr(self, key) for key in keys)]
        if not (kept := self._cache.folder / f"{full_digest(about)[:24]}.kinds.json").exists():
            write_text(kept, json.dumps(self._guess(path)))
        guesses: dict[str, Any] = json.loads(kept.read_bytes())
        return guesses

    def _guess(self, path: Path) -> dict[str, Any]:
        _, profile = self._open(path, problems := Problems("the table's rows"))
        problems.raise_if_any(self._cache.folder / f"problems-{full_digest(str(path))[:8]}.txt")
        for key, names in {"target": self._targets_named, "ignore": as_list(self.ignore), "kinds": self.kinds}.items():
            if missing := [name for name in names if profile.find(name) is None]:
                name = missing[0]
                raise SettingError(f"dataset.{key}", f"{path} has no column '{name}'. {suggest(name, profile.counts)}")
        if self.check_columns:
            self._refuse_missing_header(profile)
        taken = [*self._targets_named, *as_list(self.ignore), *self._columns().find(profile.counts).values()]
        columns, guesses = choose_columns(profile, taken, self.kinds)
        written = profile.as_written(columns, self.day_first, Problems())
        return {"columns": [column.model_dump(exclude_defaults=True) for column in written], "doubts": guesses}

    def _refuse_missing_header(self, profile: Profile) -> None:
        """The first row was taken for one if the target is named like one of its own cells."""
        target = profile.find(self._targets_named[0]) or ""
        numbers = [name for name in profile.counts if re.fullmatch(r"-?\d+[.,]\d+", name)]
        if len(numbers) > len(profile.counts) / 2 and (target in numbers or target in profile.counts[target]):
            raise SettingError(
                "dataset.train",
                f"{profile.name} seems to have no header, since its columns are named {abridge(numbers, 3)}. Add one. "
                "If those are their names, set dataset.check_columns=false.",
            )

    @cached_property
    def _processor(self) -> TableProcessor:
        if self.table_columns is not None:
            return TableProcessor(self.table_columns)
        train, about = self._divided["train"], ["columns", self._division, self.resist_outliers]
        fit = partial(fitted, self._found, train, self.resist_outliers)
        return TableProcessor(self._cache.remembered(train.table, about, fit))

    def _check_found_classes(self, table: Any, targets: Any, problems: Problems) -> None:
        before = len(problems)
        super()._check_found_classes(table, targets, problems)
        counts = checks.label_counts(self._divided["train"])
        if self.check_labels and len(problems) == before and labels.are_amounts(counts):
            detail = f"{self._label_column} holds {len(counts):,} numbers. To predict them, set objective=regression"
            problems.add(labels.NO_CLASSES, table.layout.origin.name, detail)

    def _unread_split_columns(self, table: Any) -> list[str]:
        named = set(map(folded, [*self.kinds, *as_list(self.ignore)]))
        return [name for name in table.layout.split_columns if folded(name) not in named]

    def _check_inputs(self) -> None:
        train, problems = self._divided["train"], Problems("the table's columns")
        if self.table_columns:
            trained.check_new_categories(self._processor.columns, train, problems)
        guesses = ((name, Guess(*own)) for name, own in self._guesses["doubts"].items())
        doubts.check_guesses(guesses, self.train, problems)
        unread = (column for own in self._guesses["columns"] if not self._reads(column := Column(**own)))
        doubts.check_unread(unread, self.train, problems)
        doubts.check_leaks(self._found, train, self.kinds, problems)
        problems.raise_if_any(None)
