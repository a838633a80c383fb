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
from framework.errors import SettingError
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
        for split in self._source_splits:
            if not (path := self._path(getattr(self, split)).expanduser()).exists():
                raise SettingError(f"dataset.{split}", f"{path} does not exist. Name a folder of classes, or a table.")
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
        # The training folder may hold the folders of all splits, unless `train: .` says that those are its classes.
        named = {split: os.path.abspath(own) for split, own in folders.items() if split != "train" or self.train == "."}
        classes, listed = list(map(str, self.classes or ())), {}
        for split, files in find_splits(Path(), named, classes, self._selection)[0].items() if named else ():
            listed[split] = [_record(os.path.relpath(file.path, named[split]), file.label) for file in files]
        if "train" in folders.keys() - named.keys():
            found, has_splits = find_splits(folders["train"], {}, classes, self._selection, "dataset.train")
            listed["train"] = [
                _record(file.path, file.label) | ({"split": split} if has_splits else {})
                for split, files in found.items()
                for file in files
            ]
        return listed

    def _folder_source(self, split: str) -> Source:
        folder, records = self._path(getattr(self, split)).expanduser(), self._listed[split]

        def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
            layout.origin = Origin(str(folder), "path")
            columns = Columns({}, self.required_inputs, self._label_reader)
            return columns.rows(enumerate(records, 1), layout, problems)

        return Source(str(folder), read, [], folder, folder, self._options | {"files": full_digest(records)})


def _record(path: str, label: str | None) -> dict[str, Any]:
    return {"id": path, "video": path, "label": label}
