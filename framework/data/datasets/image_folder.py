"""A folder of class subfolders."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from framework.config.run_hash import full_digest
from framework.data.builder import DatasetBuilder, Fraction, check_fractions
from framework.data.checks import labels
from framework.data.checks.copies import content_keys
from framework.data.checks.images import BAD_IMAGE, image_problems
from framework.data.checks.problems import Problems
from framework.data.checks.shares import Shares, overlap_share
from framework.data.datasets.class_folders import File, Selection, find_splits
from framework.data.datasets.folder_splits import hold_out, with_fold, with_namesakes
from framework.data.folds import Fold, FoldCount, FoldNumber, SplitBy, check_fold_arguments, refuse_given_val
from framework.data.items import ignores_pixels
from framework.data.processors.image import ImageProcessor
from framework.data.processors.image_io import SUFFIXES
from framework.data.processors.image_reader import ImageReader
from framework.data.processors.media import IMAGES
from framework.data.remote import copies
from framework.data.remote.urls import joined
from framework.errors import SettingError
from framework.run_folder.fingerprint import Folder
from framework.targets.classes import in_order_of
from framework.utils.console import log
from framework.utils.files import is_url, remember
from framework.utils.seeding import key

_BAD_FILE = replace(BAD_IMAGE, remedy="Replace or remove them.")


class ImageFolder(DatasetBuilder):
    """Reads images from `root/CLASS/*` or `root/{train,val,test}/CLASS/*`.

    Where the folders give no split, a part of each class is held out. Images directly inside the test folder are a
    split without labels.

    Args:
        root: The folder of images.
        image_processor: Turns each image into a tensor.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        test_fraction: The share of the training samples that is held out for testing, if no other split is given.
        classes: The classes in order. By default they are the folders' names, sorted.
        model_needs: The inputs that the model reads, and how it wants them processed. Lockstep fills it in.
        train: The folder of the training split, if its name does not say so.
        val: The folder of the validation split, if its name does not say so.
        test: The folder of the test split, if its name does not say so.
        data_dir: The folder for downloads and prepared data. Lockstep fills it in from `env.data_dir`.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
        split_by: What decides whether a sample is held out. With `content`, copies of a sample stay in one split. With
            `id`, its id, name or position decides.
        exclude: Patterns for the names of files and folders to leave out.
        check_files: Whether to refuse files that must be converted first, and folders that seem to hold masks.
        check_overlap: Whether to refuse a held-out split of which over half is also in the training split.
    """

    check_arguments = staticmethod(check_fold_arguments)

    def __init__(
        self,
        root: str,
        image_processor: ImageProcessor | None = None,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.1,
        classes: list[str] | None = None,
        model_needs: dict[str, dict[str, Any]] | None = None,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        data_dir: str | None = None,
        folds: FoldCount = None,
        fold: FoldNumber = None,
        split_by: SplitBy = "content",
        exclude: list[str] | None = None,
        check_files: bool = True,
        check_overlap: bool = True,
    ) -> None:
        self._fold = Fold.of(folds, fold)
        check_fractions(val_fraction, test_fraction)
        self._named = {split: name for split, name in (("train", train), ("val", val), ("test", test)) if name}
        self._places = [joined(root, name) for name in self._named.values() or [""]]
        self._named = {
            split: str(copies.local_path(data_dir, name).absolute()) if is_url(name) else name
            for split, name in self._named.items()
        }
        self._root, self._given_classes, self._data_dir = copies.local_path(data_dir, root), classes, data_dir
        self._fractions, self._needs = {"val": val_fraction, "test": test_fraction}, model_needs or {}
        self._split_by, self._selection = split_by, Selection(IMAGES, exclude or (), check_files)
        self.check_overlap = check_overlap
        self._processor = image_processor or ImageProcessor()
        self._processor.configure(self._needs.get("image", {}))

    def prepare_data(self) -> None:
        if self._named and "train" not in self._named and self.run_type == "train":
            raise SettingError("dataset.train", "with val or test, name the training folder in train too.")
        copies.fetch(self._data_dir, ".", *self._places)
        self._contents = self._read_contents(is_prepared=False)
        problems, cache = Problems(f"the images in {self._root}"), self._cache
        paths = [file.path for split in self.needed_splits for file in self._splits.get(split, [])]
        for note in self._selection.notes:
            log.info(note)
        passed = cache and cache / f"{full_digest([str(self._root.resolve()), paths, self._max_value])[:24]}.passed"
        if not (passed and passed.exists()):
            for number, kind, reason in image_problems(len(paths), lambda n: self._root / paths[n], self._max_value):
                problems.add(_BAD_FILE if kind == BAD_IMAGE else kind, str(self._root / paths[number]), reason)
        if self.run_type != "predict":
            self._check_labels(problems)
        problems.raise_if_any(cache / f"problems-{key(str(self._root)):x}.txt" if cache else None)
        if passed:
            remember(passed)

    def split_shares(self) -> Shares:
        train, shares = self._splits.get("train", []), {}
        trained, paths = {self._contents[file.path] for file in train}, {file.path for file in train}
        for split in ("val", "test"):
            files = self._splits.get(split, []) if split in self.needed_splits else []
            repeated = [file.path for file in files if self._contents[file.path] in trained]
            if repeated and {file.path for file in files} != paths:  # It may name the very folder of train.
                checks = self.check_overlap and split in self._found[0]  # Only split_by=id holds out copies.
                shares[split] = overlap_share(split, len(repeated) / len(files), repeated[0], check_overlap=checks)
        return shares

    def load(self, split: str) -> Dataset[dict[str, Any]]:
        files, numbers = self._splits.get(split, []), {name: number for number, name in enumerate(self._classes)}
        if self.run_type != "predict":
            self._check_classes(split, problems := Problems(f"the images in {self._root}"))
            problems.raise_if_any(None)
        targets = [None if file.label is None else numbers.get(file.label) for file in files]
        targets = [None] * len(files) if None in targets else targets
        return _Images(
            self._root,
            [file.path for file in files],
            targets,
            ImageReader(self._processor, self.augments(split), always_tells_training=True),
        )

    def processors(self) -> dict[str, ImageProcessor]:
        return {"image": self._processor}

    def info(self) -> dict[str, Any]:
        counts = self._counts("train")
        return {
            "num_classes": len(self._classes),
            "classes": self._classes,
            "class_counts": [counts[name] for name in self._classes],
            "image_shape": self._processor.shape,
        }

    def data_files(self) -> list[Any]:
        return [Folder(self._root / name, SUFFIXES) for name in self._named.values() or ["."]]

    def image_files(self, split: str) -> set[str]:
        root = os.path.realpath(self._root)
        return {os.path.normpath(os.path.join(root, file.path)) for file in self._splits.get(split, [])}

    @property
    def _max_value(self) -> float | None:
        return getattr(self._processor, "max_value", None)

    def _counts(self, split: str) -> Counter[str]:
        return Counter(file.label for file in self._splits.get(split, []) if file.label is not None)

    def _check_labels(self, problems: Problems) -> None:
        counts = self._counts("train")
        for split in self.needed_splits:
            self._check_classes(split, problems)
        if not self._given_classes:
            for detail in labels.odd_spellings(counts).values():
                problems.add(labels.LABEL_SPELLING, str(self._root), detail)
            if len(counts) == 1:
                problems.add(labels.ONE_CLASS, str(self._root), f"all images are in the folder '{min(counts)}'")
        elif counts:
            for split in self.needed_splits:
                labels.warn_of_untrained(split, self._counts(split), counts)

    def _check_classes(self, split: str, problems: Problems) -> None:
        for detail in labels.unseen_labels(list(self._counts(split)), self._classes).values():
            problems.add(labels.UNSEEN_LABEL, f"{self._root} ({split})", detail)

    @cached_property
    def _classes(self) -> list[str]:
        trains = self.run_type == "train"
        found = self._counts("train") or (Counter() if trains else self._counts("val") + self._counts("test"))
        return self._given_classes or in_order_of(self._needs, sorted(found), trains)

    @cached_property
    def _splits(self) -> dict[str, list[File]]:
        splits, has_split_folders = self._found
        held_out = {"val": self._fractions["val"]} if has_split_folders else self._fractions
        refuse_given_val(self._fold, "val" in splits)
        splits = hold_out(splits, {split: part for split, part in held_out.items() if split not in splits}, self._key)
        return with_fold(splits, self._fold, self._key) if self._fold else splits

    @cached_property
    def _found(self) -> tuple[dict[str, list[File]], bool]:
        return find_splits(self._root, self._named, self._given_classes or (), self._selection)

    def _key(self, file: File) -> str | int:
        return self._groups[file.path] if self._split_by == "content" else key(file.name)

    @cached_property
    def _groups(self) -> dict[str, str]:
        return with_namesakes(self._contents)

    @cached_property
    def _contents(self) -> dict[str, str]:
        return self._read_contents(is_prepared=True)

    def _read_contents(self, is_prepared: bool) -> dict[str, str]:
        paths = sorted({file.path for files in self._found[0].values() for file in files})
        return dict(zip(paths, content_keys(self._root, paths, self._cache, is_prepared), strict=True))

    @property
    def _cache(self) -> Path | None:
        return Path(self._data_dir, "annotations") if self._data_dir else None


@dataclass
class _Images(Dataset[dict[str, Any]]):
    root: Path
    paths: list[str]
    targets: list[Any]
    image_reader: ImageReader

    def __len__(self) -> int:
        return len(self.paths)

    @ignores_pixels
    def __getitem__(self, index: int) -> dict[str, Any]:
        image = self.image_reader(*self.image_source(index), lambda: index)
        return {"id": self.paths[index], **image, "targets": self.targets[index]}

    def image_source(self, index: int) -> tuple[Path, str]:
        return self.root / self.paths[index], self.paths[index]

    @property
    def distinct_images(self) -> int:
        return len(self.paths)

    @property
    def fixed_inputs(self) -> set[str]:
        return {"image"} if self.image_reader.is_fixed else set()
