"""The base class of datasets."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset, default_collate

SPLITS = ("train", "val", "test")


class DatasetBuilder:
    """Prepares a dataset's files once, and loads its splits on every rank."""

    def prepare_data(self) -> None:
        """Download or write files. Runs on one rank, in an instance of its own: keep nothing on `self`."""

    def load(self, split: str) -> Dataset[Any] | None:
        """The "train", "val" or "test" split, or None if there is none. Items are dicts. Only read files here."""
        raise NotImplementedError(f"{type(self).__name__} must define load(split).")

    def info(self) -> dict[str, Any]:
        """Values, such as `num_classes`, for the arguments that the config omits. Runs after `load`."""
        return {}

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Join items into a batch. A key that is None in every item, like a missing label, is left out."""
        keys = [key for key in items[0] if any(item[key] is not None for item in items)]
        return {key: default_collate([item[key] for item in items]) for key in keys}
