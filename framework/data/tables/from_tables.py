"""Which prepared table each split of a dataset comes from."""

from functools import cached_property
from typing import Any

from framework.data.builder import DatasetBuilder
from framework.data.folds import Fold, check_fold_arguments, refuse_given_val
from framework.data.tables.cache import Cache
from framework.data.tables.rows import Source
from framework.data.tables.splitting import divide, fractions_for
from framework.data.tables.table import Split, Table


class FromTables(DatasetBuilder):
    """A split that has no source of its own is held out of the training one."""

    val_fraction: float
    test_fraction: float
    folds: int | None
    fold: int | None

    check_arguments = staticmethod(check_fold_arguments)

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned loader worker, which calls `collate`. The sources hold closures, and can be found again."""
        return {name: value for name, value in vars(self).items() if name != "_sources"}

    def sources(self) -> dict[str, Source]:
        """By split. `train` is there, and no file has been opened."""
        raise NotImplementedError

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return self.sources()

    @cached_property
    def _cache(self) -> Cache:
        raise NotImplementedError

    def _home_of(self, split: str) -> str:
        return split if split in self._sources else "train"

    @property
    def _homes(self) -> list[str]:
        """An evaluation needs only its own file."""
        return [name for name in self._sources if name in map(self._home_of, self.needed_splits)]

    @cached_property
    def _tables(self) -> dict[str, Table]:
        return {name: self._cache.open(self._sources[name]) for name in self._homes}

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
        return self._fractions | ({"folds": self.folds, "fold": self.fold} if self.folds else {})

    @cached_property
    def _divided(self) -> dict[str, Split]:
        refuse_given_val(fold := Fold.of(self.folds, self.fold), "val" in self._sources)
        return divide(self._tables["train"], self._fractions, fold)

    def _split(self, name: str) -> Split | None:
        return self._divided.get(name) if self._home_of(name) == "train" else Split(self._tables[name])
