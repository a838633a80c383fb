"""Video clips, in a folder for each class or in a table."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.config.run_hash import full_digest
from framework.data.annotations.columns import Columns
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLITS
from framework.data.checks.problems import Origin, Problems
from framework.data.datasets.annotations import Annotations
from framework.data.datasets.class_folders import Selection, find_splits
from framework.data.formats.layout import Layout
from framework.data.formats.parquet import parts_of
from framework.data.processors.media import VIDEOS
from framework.utils.console import log


@dataclass(kw_only=True, eq=False)
class Videos(Annotations):
    """Reads clips from a folder that has a subfolder for each class, or from a table with a column `video`.

    Args:
        train: The folder or table of the training split. A folder may also hold `train`, `val` and `test`.
        val: The folder or table of the validation split.
        test: The folder or table of the test split.
        exclude: Patterns for the names of files and folders to leave out.
        check_files: Whether to refuse files that must be converted first.
    """

    exclude: list[str] = field(default_factory=list)
    check_files: bool = True

    @property
    def required_inputs(self) -> list[str]:
        return list(dict.fromkeys([*super().required_inputs, "video"]))

    def prepare_data(self) -> None:
        self._fetch()
        self._listed  # noqa: B018 - Listing the folders makes the notes.
        for note in self._selection.notes:
            log.info(note)
        super().prepare_data()

    def sources(self) -> dict[str, Source]:
        return super().sources() | {split: self._folder_source(split) for split in self._listed}

    def _column_notes(self) -> list[str]:
        return [] if self._listed.keys() >= self._tables.keys() else super()._column_notes()

    @cached_property
    def _selection(self) -> Selection:
        return Selection(VIDEOS, self.exclude, self.check_files)

    @cached_property
    def _listed(self) -> dict[str, list[dict[str, Any]]]:
        """For each split that names a folder, a record for each of its files."""
        paths = {split: self._path(name).expanduser() for split in SPLITS if (name := getattr(self, split))}
        folders = {split: path for split, path in paths.items() if path.is_dir() and not parts_of(path)}
        classes, is_whole = list(map(str, self.classes or ())), list(paths) == ["train"]
        if not folders:
            return {}
        named = {} if is_whole else {split: os.path.abspath(folder) for split, folder in folders.items()}
        found, has_splits = find_splits(folders["train"] if is_whole else Path(), named, classes, self._selection)
        listed: dict[str, list[dict[str, Any]]] = {split: [] for split in folders}
        for split, files in found.items():
            for file in files:
                name = file.path if is_whole else os.path.relpath(file.path, named[split])
                record = {"id": name, "video": name, "label": file.label}
                listed["train" if is_whole else split].append(
                    record | ({"split": split} if is_whole and has_splits else {})
                )
        return listed

    def _folder_source(self, split: str) -> Source:
        folder, records = self._path(getattr(self, split)).expanduser(), self._listed[split]

        def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
            layout.origin = Origin(str(folder), "path")
            columns = Columns({}, self.required_inputs, self._label_reader)
            return columns.rows(enumerate(records, 1), layout, problems)

        return Source(str(folder), read, [], folder, folder, self._options | {"files": full_digest(records)})
