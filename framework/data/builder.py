"""The base class of datasets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field
from torch.utils.data import Dataset, default_collate

from framework.data.items import as_dict, ignores_pixels
from framework.errors import DataError
from framework.run_folder.fingerprint import Folder, Listed, Summed

SPLITS = ("train", "val", "test")
# How people name them, in folders and columns.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")

# What a model reads: input -> how the dataset should process it, unless the config says otherwise.
Needs = dict[str, dict[str, Any]]
ANYTHING = "*"  # Among a model's needs: a part of it does not say what it reads.
Fraction = Annotated[float, Field(ge=0, lt=1)]


class DatasetBuilder:
    """Prepares a dataset's files once, and loads its splits on every rank."""

    needed_splits: Sequence[str] = SPLITS  # Set before `prepare_data`. An evaluation loads only one.
    run_type: str = "train"  # Set before `prepare_data`, to the config's `run_type`.
    collate_may_reorder = False  # Whether `collate` is a script's, which may sort a batch by length.

    def augments(self, split: str) -> bool:
        """Return whether the split is augmented. The training split is not while it is predicted."""
        return split == "train" and self.run_type == "train"

    def prepare_data(self) -> None:
        """Download or write files. Runs on one rank, in an instance of its own: keep nothing on `self`."""

    def load(self, split: str) -> Dataset[Any] | None:
        """Return the split `train`, `val` or `test`, or None if there is none. Only read files here."""
        raise NotImplementedError(f"{type(self).__name__} must define load(split).")

    def info(self) -> dict[str, Any]:
        """Return values, such as `num_classes`, for the arguments that the config omits. It runs after `load`."""
        return {}

    def processors(self) -> Mapping[str, Any]:
        """Return what turns each raw input into entries of an item, by its name. They are saved for inference."""
        return {}

    def make_task(self, info: dict[str, Any]) -> Any:
        """Return the `Task` that says what a prediction is. With None, it is a classification or a regression.

        Args:
            info: The values of `info()` or, when a trained run is evaluated, those that it stored.
        """
        return None

    def data_files(self) -> Iterable[Any]:
        """Return the paths of the files and folders that hold the data. A run is not resumed once they have changed."""
        return ()

    def split_shares(self) -> Mapping[str, Mapping[str, float]]:
        """Return shares of each split's samples for `result.json`, such as `{"test": {"cut_share": 0.1}}`.

        Runs on rank 0 alone, after `load` and before training or scoring, so it may refuse the data.
        """
        return {}

    def reading_notes(self) -> list[str]:
        """Return lines for the summary before a run."""
        return []

    def sample_as_text(self, batch: Mapping[Any, Any]) -> list[tuple[str, str]]:
        """Return names and descriptions that show a batch of one sample better than its tensors do."""
        return []

    @ignores_pixels
    def collate(self, items: Sequence[Any]) -> Mapping[Any, Any]:
        """Join items into a batch. A key that is None in every item, like a missing label, is left out."""
        items = items if type(items[0]) is dict else [as_dict(item) for item in items]
        batch = {}
        for key in items[0]:
            try:
                values = [item[key] for item in items]
                if any(value is not None for value in values):
                    batch[key] = default_collate(values)
            except (KeyError, TypeError, RuntimeError) as error:
                entry = f"element {key}" if type(key) is int else f"'{key}'"
                if type(items[0][key]).__module__.startswith("PIL."):
                    raise DataError(f"dataset: the items' {entry} is a PIL image. Add a transform: ToTensor.") from None
                remedy = (
                    "Give every item tensors of one shape, or join them in dataset.collate_fn or a builder's collate()."
                )
                if key == "image" and "image" in self.processors():
                    remedy = "End dataset.image_processor's steps at one size, as with [Resize, CenterCrop]."
                problem = f"{type(error).__name__}: {error}"
                raise DataError(f"dataset: the items' {entry} cannot be stacked: {problem}\n{remedy}") from error
        return batch


def declared_files(builder: DatasetBuilder) -> list[Any]:
    if not callable(builder.data_files):
        name = type(builder).__name__
        raise DataError(f"dataset: {name}.data_files hides the builder's method of that name. Rename the attribute.")
    found = builder.data_files()
    return [
        item
        for item in ([found] if isinstance(found, str | os.PathLike) else found or ())
        if isinstance(item, Folder | Listed | Summed) or (isinstance(item, str | os.PathLike) and os.path.exists(item))
    ]


def check_fractions(val_fraction: float, test_fraction: float) -> None:
    if val_fraction + test_fraction >= 1:
        raise ValueError("val_fraction and test_fraction leave nothing to train on.")


def held_out_count(fraction: float, total: int, left: int) -> int:
    """At least one where any is asked for, but never the last."""
    return min(max(round(total * fraction), fraction > 0), left - 1)
