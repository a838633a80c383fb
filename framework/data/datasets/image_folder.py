"""A folder of class subfolders."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from framework.data.builder import SPLIT_NAMES, DatasetBuilder, Fraction, check_fractions, held_out_count
from framework.data.processors.image import ImageProcessor
from framework.data.processors.image_io import SUFFIXES, read_image
from framework.errors import DataError, abridge, suggest
from framework.utils.console import log
from framework.utils.seeding import key

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")


class ImageFolder(DatasetBuilder):
    """Reads `root/CLASS/*`, holding out parts of each class, or `root/{train,val,test}/CLASS/*`.

    Images directly inside `root/test` are a test split without labels.
    """

    def __init__(
        self,
        root: str,
        image_processor: ImageProcessor | None = None,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.1,
        classes: list[str] | None = None,
        model_needs: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        check_fractions(val_fraction, test_fraction)
        self._root, self._given_classes = Path(root).expanduser(), classes
        self._fractions = {"val": val_fraction, "test": test_fraction}
        self._processor = image_processor or ImageProcessor()
        self._processor.suit((model_needs or {}).get("image", {}))

    def load(self, split: str) -> Dataset[dict[str, Any]]:
        files = self._splits.get(split, [])
        numbers = {name: number for number, name in enumerate(self._classes)}
        for path, label in files:
            if label is not None and label not in numbers:
                raise DataError(
                    f"{self._root / path}: '{label}' is not a class of the training data. {suggest(label, numbers)}"
                )
        targets = [None if label is None else numbers[label] for _, label in files]
        return _Images(self._root, [path for path, _ in files], targets, self._processor, self.augments(split))

    def processors(self) -> dict[str, ImageProcessor]:
        return {"image": self._processor}

    def info(self) -> dict[str, Any]:
        counts = Counter(label for _, label in self._splits.get("train", []))
        return {
            "num_classes": len(self._classes),
            "classes": self._classes,
            "class_counts": [counts[name] for name in self._classes],
            "image_shape": self._processor.shape,
        }

    @cached_property
    def _classes(self) -> list[str]:
        return self._given_classes or sorted({str(label) for _, label in self._splits.get("train", [])})

    @cached_property
    def _splits(self) -> dict[str, list[tuple[str, str | None]]]:
        """Split -> (path below the root, class), sorted."""
        if not self._root.is_dir():
            raise DataError(
                f"dataset.root: {self._root.resolve()} is not a folder. Name one with a subfolder for each class."
            )
        paths = sorted(_image_paths(self._root))
        if not paths:
            raise DataError(
                f"dataset.root: {self._root.resolve()} holds no images. Expected {abridge(sorted(SUFFIXES))}."
            )
        tops = {path[0].lower() for path in paths if len(path) > 1}
        has_split_folders = bool(tops) and tops <= SPLIT_NAMES.keys()
        if not has_split_folders and len(tops & SPLIT_NAMES.keys()) > 1:
            odd = abridge(sorted(tops - SPLIT_NAMES.keys()))
            raise DataError(f"dataset.root: {self._root} holds split folders, and also {odd}. Move those out.")
        splits: dict[str, list[tuple[str, str | None]]] = {}
        for path in paths:
            split, below = (
                (SPLIT_NAMES.get(path[0].lower(), "train"), path[1:]) if has_split_folders else ("train", path)
            )
            if len(below) < 2 and split != "test":
                raise DataError(
                    f"{self._root.joinpath(*path)} is in no class folder. Move it into one, or out of the dataset."
                )
            # macOS spells accents in file names with other code points than Linux does.
            label = unicodedata.normalize("NFC", below[0]) if len(below) > 1 else None
            splits.setdefault(split, []).append(("/".join(path), label))
        if len({label is None for _, label in splits.get("test", [])}) > 1:
            raise DataError(f"{self._root}: only some test images are in class folders. Put in all of them, or none.")
        held_out = {"val": self._fractions["val"]} if has_split_folders else self._fractions
        return _hold_out(splits, {split: fraction for split, fraction in held_out.items() if split not in splits})


def _image_paths(root: Path) -> Iterator[tuple[str, ...]]:
    skipped: Counter[str] = Counter()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if _is_visible(name) and not _leads_back(here, name)]
        for name in filter(_is_visible, files):
            if (suffix := Path(name).suffix.lower()) in SUFFIXES:
                yield (*here.relative_to(root).parts, name)
            else:
                skipped[suffix or name] += 1
    if skipped:
        kinds = abridge(f"{count} {suffix}" for suffix, count in skipped.most_common())
        log.warning(f"{root}: left out files that are not images of a known kind: {kinds}.")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _leads_back(folder: Path, name: str) -> bool:
    return (folder / name).is_symlink() and folder.resolve().is_relative_to((folder / name).resolve())


def _hold_out(
    splits: dict[str, list[tuple[str, str | None]]], fractions: dict[str, float]
) -> dict[str, list[tuple[str, str | None]]]:
    """Take a part of each class from the training split, by a hash of the path: the same for every seed."""
    by_class: dict[str | None, list[tuple[str, str | None]]] = {}
    for file in sorted(splits.pop("train", []), key=lambda file: key(file[0])):
        by_class.setdefault(file[1], []).append(file)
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
    targets: list[int | None]
    processor: ImageProcessor
    training: bool

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.paths[index]
        image = self.processor(read_image(self.root / path, path), self.training)
        return {"id": path, **image, "targets": self.targets[index]}
