"""Which prepared table each split of a dataset comes from."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from framework.config.run_hash import digest
from framework.data.annotations.cache import Cache
from framework.data.annotations.contents import joined_by_original
from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.annotations.rows import Source
from framework.data.annotations.splitting import divide, fractions_for
from framework.data.builder import DatasetBuilder
from framework.data.checks.repeats import Contents, copies_among
from framework.data.checks.shares import Shares, overlap_share
from framework.data.folds import Fold, SplitBy, check_fold_arguments, refuse_given_val
from framework.errors import SettingError
from framework.utils.files import replacing


class FromTables(DatasetBuilder):
    """A split that has no source of its own is held out of the training one."""

    val_fraction: float
    test_fraction: float
    folds: int | None
    fold: int | None
    split_by: SplitBy = "id"  # Enough where `image_id` is a hash of the content already.
    check_overlap: bool | None = None  # None where the dataset has no such argument.

    derived_role = "video"  # The files of this role stay in one split if their names show one original.

    check_arguments = staticmethod(check_fold_arguments)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker gets a copy, to call `collate`. The sources hold closures, and can be found again."""
        return {name: value for name, value in vars(self).items() if name not in ("_sources", "_hashes")}

    def sources(self) -> dict[str, Source]:
        """Return each split's source, without opening a file. Only a baseline can do without `train`."""
        raise NotImplementedError

    def split_shares(self) -> Shares:
        shares: Shares = {name: {} for name in self.needed_splits}
        held_out = {name: rows for name in shares if name != "train" and (rows := self._split(name))}
        if not held_out or (trained := self._trained_on()) is None:
            return shares
        for name, rows in held_out.items():
            source_split = self._source_split(name)
            if source_split != "train" and self._is_training_data(source_split):
                continue  # That shows what was learnt, and misleads nobody.
            if source_split == "train" and self.split_by == "id" and not rows.table.has("split"):
                checks: bool | None = False  # The config asks for this cut.
            else:
                checks = self.check_overlap
            share, first = copies_among(self._contents(source_split, rows).ids, trained)
            example = rows.table.place_of(rows.rows[first])
            shares[name] = overlap_share(name, share, example, f"dataset.{source_split}", checks)
        return shares

    def _is_training_data(self, source_split: str) -> bool:
        return os.path.realpath(self._sources[source_split].name) == os.path.realpath(self._sources["train"].name)

    def _trained_on(self) -> Contents | None:
        """An evaluation may read no training file. It then compares with the hashes that training has left."""
        if "train" in self._tables:
            return self._contents("train", train) if (train := self._divided["train"]) else None
        if "train" not in self._sources or not self._trained_rows_file.exists():
            return None
        with np.load(self._trained_rows_file) as saved:
            return Contents(saved["ids"], bool(saved["repeat_by_nature"]))

    def _remember_training_rows(self) -> None:
        if trained := self._trained_on():
            # A data folder that cannot be written serves runs too, once all is prepared in it.
            with suppress(OSError), replacing(self._trained_rows_file) as partial, partial.open("wb") as file:
                np.savez(file, **trained._asdict())

    @property
    def _trained_rows_file(self) -> Path:
        division = [self.val_fraction, self.test_fraction, self.folds, self.fold, self.split_by]
        return self._cache.trained_rows_file(self._sources["train"], division)

    def _contents(self, source_split: str, split: Split) -> Contents:
        hashes = self._hashes_of(source_split, split.table)
        return Contents(hashes["ids"][split.rows], bool(hashes["repeat_by_nature"]))

    def _hashes_of(self, source_split: str, table: PreparedTable) -> dict[str, Any]:
        if source_split not in self._hashes:
            self._hashes[source_split] = self._cache.contents(table, self._sources[source_split])
        return self._hashes[source_split]

    @cached_property
    def _hashes(self) -> dict[str, dict[str, Any]]:
        return {}

    def _groups(self, table: PreparedTable) -> Any:
        """Return the group of each training row, or None if `image_id` serves or nothing is held out."""
        if self.split_by == "id" or not len(table) or not (self.folds or any(self._fractions.values())):
            return None
        groups = self._groups_by_content(table)
        if self.derived_role not in table.columns.column_names or not table.has(self.derived_role):
            return groups
        return joined_by_original(groups, table.columns[self.derived_role].to_pylist())

    def _groups_by_content(self, table: PreparedTable) -> Any:
        return self._hashes_of("train", table)["groups"]

    @cached_property
    def _sources(self) -> dict[str, Source]:
        if not (sources := self.sources()):
            raise SettingError("dataset.train", "is null, and no other split has a file. Name one.")
        return sources

    @property
    def _problems_file(self) -> Path:
        return self._cache.folder / f"problems-{digest(next(iter(self._sources.values())).name)}.txt"

    def _training_table(self, learnt: str) -> PreparedTable:
        if "train" not in self._tables:
            remedy = "Name its file, or a trained run with config=RUN/config.yaml."
            raise SettingError("dataset.train", f"is needed, since the model has no {learnt} of its own. {remedy}")
        return self._tables["train"]

    @cached_property
    def _cache(self) -> Cache:
        raise NotImplementedError

    def _source_split(self, split: str) -> str:
        return split if split in self._sources else "train"

    @property
    def _source_splits(self) -> list[str]:
        """An evaluation needs only its own file."""
        return [name for name in self._sources if name in map(self._source_split, self.needed_splits)]

    @cached_property
    def _tables(self) -> dict[str, PreparedTable]:
        return {name: self._cache.open(self._sources[name]) for name in self._source_splits}

    @property
    def _fractions(self) -> dict[str, float]:
        return fractions_for(self._sources, self.val_fraction, self.test_fraction)

    @property
    def _shares(self) -> dict[str, float]:
        """About how much each held-out split has."""
        rest = 1 - self._fractions.get("test", 0)
        return self._fractions | ({"val": rest / self.folds} if self.folds else {})

    @property
    def _division(self) -> dict[str, Any]:
        """All that decides the training split, for the names of what is cached about it."""
        folds = {"folds": self.folds, "fold": self.fold} if self.folds else {}
        return {**self._fractions, **folds, "split_by": self.split_by}

    @cached_property
    def _divided(self) -> dict[str, Split]:
        table = self._tables["train"]
        refuse_given_val(fold := Fold.of(self.folds, self.fold), "val" in self._sources)
        return divide(table, self._fractions, fold, self._groups(table))

    def _split(self, name: str) -> Split | None:
        if self._source_split(name) != "train":
            return Split(self._tables[name])
        return self._divided.get(name) if "train" in self._sources else None
