"""Any torch datasets, as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from framework.config.instantiate import Deferred
from framework.data.builder import SPLITS, DatasetBuilder, Fraction, held_out_count
from framework.data.folds import Fold, FoldCount, FoldNumber, check_fold_arguments
from framework.data.in_memory import InMemory
from framework.data.items import as_dict
from framework.data.loading.sampler import permute
from framework.data.loading.streams import is_stream
from framework.errors import DataError, SettingError, abridge
from framework.utils.files import plain
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all


class Splits(DatasetBuilder):
    """Rank 0 builds each dataset first, so `download=True` is safe. Only the splits that a run needs are built.

    `keys` names the elements of a tuple, for a model that takes a dict.
    """

    _deferred_arguments = SPLITS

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
    ) -> None:
        self._fold = Fold.of(folds, fold)
        self._sources = {"train": train, "val": val, "test": test}
        if train is None:
            raise ValueError("train is null. Give it a dataset, as in train: {_target_: my_project.data.Points}.")
        if val_fraction and val is not None:
            raise ValueError("val_fraction holds out a part of train, and val is set too. Keep one.")
        self._val_fraction, self._classes, self._built = val_fraction, classes, dict[str, Any]()
        self._seed = torch.initial_seed()  # Lockstep has just keyed it by the run's seed.
        self.has_own_collate, self._may_reorder = bool(keys or collate_fn), bool(collate_fn)
        if self.has_own_collate:
            self.collate = _Collate(collate_fn, keys)  # type: ignore[method-assign]

    def prepare_data(self) -> None:
        for split in self.needed_splits:
            self._dataset("train" if split == "val" and (self._val_fraction or self._fold) else split)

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

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker needs only `collate`."""
        return {}

    def _dataset(self, split: str) -> Any:
        if split not in self._built:
            dataset = self._sources[split]
            if isinstance(dataset, Deferred):
                with restoring_randomness():
                    seed_all(key(self._seed, split))  # With one key, generated splits would hold the same samples.
                    dataset = dataset.build()
            _check(split, dataset)
            self._built[split] = dataset
        return self._built[split]

    def _part_of_train(self, split: str) -> Subset[Any]:
        """The same samples are held out for every seed."""
        dataset = self._dataset("train")
        if is_stream(dataset):
            setting = "dataset.folds" if self._fold else "dataset.val_fraction"
            raise SettingError(setting, "needs a dataset with indices, not a stream. Set dataset.val.")
        size = len(dataset)
        order = permute(np.arange(size), size, key("val"))
        in_val = (
            self._fold.mask(size) if self._fold else np.arange(size) < held_out_count(self._val_fraction, size, size)
        )
        return Subset(dataset, np.sort(order[in_val == (split == "val")]).tolist())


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
    """As torchvision's datasets name them."""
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
