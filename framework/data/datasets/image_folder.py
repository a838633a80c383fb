"""A folder of class subfolders."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from framework.config.run_hash import full_digest
from framework.data.builder import DatasetBuilder, Fraction, check_fractions, held_out_count
from framework.data.checks import labels
from framework.data.checks.copies import warn_of_copies
from framework.data.checks.images import BAD_IMAGE, image_problems
from framework.data.checks.problems import Problems
from framework.data.datasets.class_folders import File, find_splits
from framework.data.folds import Fold, FoldCount, FoldNumber, check_fold_arguments, refuse_given_val
from framework.data.processors.image import ImageProcessor
from framework.data.processors.image_io import SUFFIXES
from framework.data.processors.image_reader import ImageReader
from framework.data.remote import copies
from framework.records.fingerprint import Folder
from framework.targets.classes import in_order_of
from framework.utils.console import log
from framework.utils.files import is_url, remember
from framework.utils.seeding import key

_BAD_FILE = replace(BAD_IMAGE, remedy="Replace or remove them.")


class ImageFolder(DatasetBuilder):
    """Reads `root/CLASS/*`, holding out parts of each class, or `root/{train,val,test}/CLASS/*`.

    `train`, `val` and `test` name the splits' folders, where their names do not say. Images directly inside the test
    folder are a split without labels.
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
    ) -> None:
        self._fold = Fold.of(folds, fold)
        check_fractions(val_fraction, test_fraction)
        self._named = {split: name for split, name in (("train", train), ("val", val), ("test", test)) if name}
        self._places = [copies.joined(root, name) for name in self._named.values() or [""]]
        self._named = {
            split: str(copies.local_path(data_dir, name).absolute()) if is_url(name) else name
            for split, name in self._named.items()
        }
        if self._named and not train:
            raise ValueError("with val or test, name the training folder in train too.")
        self._root, self._given_classes, self._data_dir = copies.local_path(data_dir, root), classes, data_dir
        self._fractions, self._needs = {"val": val_fraction, "test": test_fraction}, model_needs or {}
        self._warnings: list[str] = []
        self._processor = image_processor or ImageProcessor()
        self._processor.suit(self._needs.get("image", {}))

    def prepare_data(self) -> None:
        for place in self._places:
            copies.fetch(self._data_dir, place)
        problems, cache = (
            Problems(f"the images in {self._root}"),
            self._data_dir and Path(self._data_dir, "annotations"),
        )
        paths = [file.path for split in self.needed_splits for file in self._splits.get(split, [])]
        for warning in self._warnings:
            log.warning(warning)
        passed = cache and cache / f"{full_digest([str(self._root.resolve()), paths, self._max_value])[:24]}.passed"
        if not (passed and passed.exists()):
            for number, kind, reason in image_problems(len(paths), lambda n: self._root / paths[n], self._max_value):
                problems.add(_BAD_FILE if kind == BAD_IMAGE else kind, str(self._root / paths[number]), reason)
        if self.run_type != "predict":
            self._check_labels(problems)
        problems.raise_if_any(cache / f"problems-{key(str(self._root)):x}.txt" if cache else None)
        if passed:
            remember(passed)
        if self.run_type == "train":
            warn_of_copies(self._root, {split: [file.path for file in own] for split, own in self._splits.items()})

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
        return self._given_classes or in_order_of(self._needs, sorted(self._counts("train")))

    @cached_property
    def _splits(self) -> dict[str, list[File]]:
        splits, has_split_folders = find_splits(self._root, self._named, self._given_classes or (), self._warnings)
        held_out = {"val": self._fractions["val"]} if has_split_folders else self._fractions
        refuse_given_val(self._fold, "val" in splits)
        splits = _hold_out(splits, {split: fraction for split, fraction in held_out.items() if split not in splits})
        return _with_fold(splits, self._fold) if self._fold else splits


def _with_fold(splits: dict[str, list[File]], fold: Fold) -> dict[str, list[File]]:
    """Each class is spread evenly over the folds."""
    pool = sorted([*splits.get("train", []), *splits.get("val", [])], key=lambda file: (file.label, key(file.name)))
    in_val = fold.mask(len(pool))
    return splits | {"train": sorted(compress(pool, ~in_val)), "val": sorted(compress(pool, in_val))}


def _hold_out(splits: dict[str, list[File]], fractions: dict[str, float]) -> dict[str, list[File]]:
    """Take a part of each class from the training split, by a hash of the path: the same for every seed."""
    by_class: dict[str | None, list[File]] = {}
    for file in sorted(splits.pop("train", []), key=lambda file: key(file.name)):
        by_class.setdefault(file.label, []).append(file)
    for files in by_class.values():
        total = len(files)
        for split, fraction in fractions.items():
            count = held_out_count(fraction, total, len(files))
            splits.setdefault(split, []).extend(files.pop() for _ in range(count))
        splits.setdefault("train", []).extend(files)
    return {split: sorted(files) for split, files in splits.items()}


@dataclass
class _Images(Dataset[dict[str, Any]]):
    root: Path
    paths: list[str]
    targets: list[Any]
    image_reader: ImageReader

    def __len__(self) -> int:
        return len(self.paths)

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
