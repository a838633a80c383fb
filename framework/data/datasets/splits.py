"""Any torch datasets, as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from framework.config.instantiate import Deferred
from framework.data.builder import SPLITS, DatasetBuilder, Fraction, held_out_count
from framework.data.checks.repeats import Contents, copies_among
from framework.data.checks.shares import Shares, overlap_share
from framework.data.datasets.sample_contents import is_augmented, read_contents, stored_contents
from framework.data.folds import Fold, FoldCount, FoldNumber, SplitBy, check_fold_arguments
from framework.data.in_memory import InMemory
from framework.data.items import as_dict
from framework.data.loading.sampler import permute
from framework.data.loading.streams import is_stream
from framework.errors import DataError, SettingError, abridge
from framework.utils.files import plain
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all


class Splits(DatasetBuilder):
    """Reads any torch datasets, as they are.

    Rank 0 builds each dataset first, so `download=True` is safe. Only the splits that a run needs are built.

    Args:
        train: The training dataset, given as a `_target_` with its arguments.
        val: The validation dataset.
        test: The test dataset.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        classes: The names of the classes, if the training dataset has no attribute `classes`.
        keys: Names for the elements of each tuple, for a model that takes a dict.
        collate_fn: A function that joins items into a batch, as for a `DataLoader`.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
        val_from: The samples of `train` without their augmentation, for the part that is held out.
        split_by: What decides whether a sample is held out. With `content`, copies of a sample stay in one split. With
            `id`, its id, name or position decides.
        check_overlap: Whether to refuse a held-out split of which over half is also in the training split.
    """

    deferred_arguments = (*SPLITS, "val_from")

    check_arguments = staticmethod(check_fold_arguments)

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        val_fraction: Fraction = 0.0,
        classes: list[str | int] | None = None,
        keys: list[str] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        folds: FoldCount = None,
        fold: FoldNumber = None,
        val_from: Any = None,
        split_by: SplitBy = "content",
        check_overlap: bool = True,
    ) -> None:
        self._fold = Fold.of(folds, fold)
        self._sources = {"train": train, "val": val, "test": test, "val_from": val_from}
        self._split_by, self._check_overlap = split_by, check_overlap
        if train is None:
            raise ValueError("train is null. Give it a dataset, as in train: {_target_: my_project.data.Points}.")
        if val_fraction and val is not None:
            raise ValueError("val_fraction holds out a part of train, and val is set too. Keep one.")
        if val_from is not None and not (val_fraction or self._fold):
            raise ValueError("val_from is for the part of train that val_fraction or folds holds out. Set one.")
        self._val_fraction, self._classes, self._built = val_fraction, classes, dict[str, Any]()
        self._seed = torch.initial_seed()  # Lockstep has just keyed it by the run's seed.
        self.has_own_collate, self.collate_may_reorder = bool(keys or collate_fn), bool(collate_fn)
        if self.has_own_collate:
            self.collate = _Collate(collate_fn, keys)  # type: ignore[method-assign]

    def prepare_data(self) -> None:
        for split in self.needed_splits:
            self._dataset("train" if split == "val" and (self._val_fraction or self._fold) else split)
        if "val" in self.needed_splits:
            self._dataset("val_from")

    def load(self, split: str) -> Any:
        if (self._val_fraction or self._fold) and split != "test":
            return self._part_of_train(split)
        dataset = self._dataset(split)
        if type(dataset) is TensorDataset and not self.has_own_collate:  # The same batches, with no loop over items.
            return InMemory(as_dict(dataset.tensors))
        return dataset

    def info(self) -> dict[str, Any]:
        own = {split: _classes_of(dataset) for split, dataset in self._built.items()}
        for split, classes in own.items():
            if classes and own.get("train") and classes != own["train"][: len(classes)]:
                raise DataError(
                    f"dataset.{split}: it numbers its classes otherwise than train does: {abridge(classes)} against "
                    f"{abridge(own['train'])}. Give every split the same classes."
                )
        names = self._classes or own.get("train")
        return {"classes": names, "num_classes": len(names)} if names else {}

    def split_shares(self) -> Shares:
        """Measure only datasets that keep their samples in memory, since reading others may take an epoch."""
        names = [name for name in ("val", "test") if self._built.get(name) is not None and not self._is_train(name)]
        if not names or (train := stored_contents(self._built.get("train"))) is None:
            return {}
        if self._val_fraction or self._fold:
            train = train._replace(ids=train.ids[~self._in_val])
        shares = {}
        for name in names:
            if (own := stored_contents(self._built[name])) is not None and len(own.ids):
                share, first = copies_among(own.ids, train)
                shares[name] = overlap_share(name, share, f"sample {first}", None, self._check_overlap)
        return shares

    def _is_train(self, split: str) -> bool:
        own, train = self._sources[split], self._sources["train"]
        return own is train or (isinstance(own, Deferred) and isinstance(train, Deferred) and own.spec == train.spec)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker needs only `collate`."""
        return {}

    def _dataset(self, split: str) -> Any:
        if split not in self._built:
            dataset = self._sources[split]
            if isinstance(dataset, Deferred):
                with restoring_randomness():
                    # With one key, generated splits would hold the same samples.
                    seed_all(key(self._seed, "train" if split == "val_from" else split))
                    dataset = dataset.build()
            _check(split, dataset)
            self._built[split] = dataset
        return self._built[split]

    def _part_of_train(self, split: str) -> Subset[Any]:
        indices = np.flatnonzero(self._in_val == (split == "val")).tolist()
        return Subset(self._plain if split == "val" else self._dataset("train"), indices)

    @property
    def _plain(self) -> Any:
        return self._dataset("train" if self._sources["val_from"] is None else "val_from")

    @cached_property
    def _in_val(self) -> Any:
        """The same samples are held out for every seed. Copies go where the first of them would go alone."""
        setting, train = "dataset.folds" if self._fold else "dataset.val_fraction", self._dataset("train")
        if is_stream(train) or is_stream(self._plain):
            raise SettingError(setting, "needs a dataset with indices, not a stream. Set dataset.val.")
        if len(self._plain) != (size := len(train)):
            raise SettingError("dataset.val_from", f"has {len(self._plain):,} samples, and train has {size:,}.")
        turns = np.argsort(permute(np.arange(size), size, key("val")))
        if self._split_by == "content" and (contents := self._contents(setting)) and not contents.repeat_by_nature:
            _, codes = np.unique(contents.ids, return_inverse=True)
            first = np.full(size, size)
            np.minimum.at(first, codes, turns)
            _, turns = np.unique(first[codes], return_inverse=True)
        groups = int(turns.max(initial=-1)) + 1
        if self._fold:
            return self._fold.mask(groups)[turns]
        return turns < held_out_count(self._val_fraction, groups, groups)

    def _contents(self, setting: str) -> Contents | None:
        if not is_augmented(self._plain):
            return stored_contents(self._plain) or read_contents(self._plain)
        if self._sources["val_from"] is None:
            raise SettingError(
                setting,
                "would validate on augmented samples: train gives other inputs each time that a sample is read.\n"
                "Name the same dataset without its augmentation in dataset.val_from. If the randomness belongs to "
                "the task, set 'dataset.val_from=${dataset.train}'.",
            )
        return stored_contents(self._plain)


def _check(split: str, dataset: Any) -> None:
    if isinstance(dataset, torch.utils.data.DataLoader):
        problem = "is a DataLoader. Name its dataset: Lockstep makes the batches, of training.batch_size."
    elif isinstance(dataset, str | dict) or not (dataset is None or _has_items(dataset)):
        problem = f"is a {type(dataset).__name__}, and no dataset. Give it a _target_, as in {{_target_: mine.Points}}."
    elif dataset is not None and not is_stream(dataset) and not hasattr(dataset, "__len__"):
        problem = f"{type(dataset).__name__} has no __len__. Add one, or make it an IterableDataset."
    else:
        return
    raise SettingError(f"dataset.{split}", problem)


def _has_items(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")


def _classes_of(dataset: Any) -> list[Any]:
    """Return the dataset's `classes`, as torchvision's datasets have them."""
    classes = plain(getattr(dataset, "classes", None))
    return classes if isinstance(classes, list) and all(type(name) in (str, int) for name in classes) else []


@dataclass(frozen=True)
class _Collate:
    function: Callable[..., Any] | None
    keys: list[str] | None

    def __call__(self, items: Sequence[Any]) -> Any:
        if self.function:
            return self._named(self.function(list(items)))
        return DatasetBuilder().collate([self._named(item) for item in items])

    def _named(self, item: Any) -> Any:
        if not self.keys:
            return item
        elements = list(as_dict(item).values())
        if len(elements) != len(self.keys):
            raise SettingError("dataset.keys", f"has {len(self.keys)} names, for items of {len(elements)} elements.")
        return dict(zip(self.keys, elements, strict=True))
