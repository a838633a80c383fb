"""A folder of class subfolders."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch.utils.data import Dataset
from torchvision.transforms import v2

from framework.console import log
from framework.data.builder import DatasetBuilder
from framework.data.images import SUFFIXES, read_image
from framework.data.randomness import key
from framework.errors import DataError, abridge, suggest

Fraction = Annotated[float, Field(ge=0, lt=1)]
Transform = Callable[[Any], Any]

_SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation"), "val")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class ImageFolder(DatasetBuilder):
    """Reads `root/CLASS/*`, holding out parts of each class, or `root/{train,val,test}/CLASS/*`.

    Images directly inside `root/test` are a test split without labels.
    """

    def __init__(
        self,
        root: str,
        image_size: PositiveInt = 224,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.1,
        classes: list[str] | None = None,
        train_transform: Transform | None = None,
        eval_transform: Transform | None = None,
    ) -> None:
        if val_fraction + test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on.")
        self._root, self._size, self._given_classes = Path(root).expanduser(), image_size, classes
        self._fractions = {"val": val_fraction, "test": test_fraction}
        to_tensor = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**_IMAGENET), v2.ToPureTensor()]
        augment = [v2.RandomResizedCrop(image_size, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()]
        self._train_transform = train_transform or v2.Compose([*augment, *to_tensor])
        self._eval_transform = eval_transform or v2.Compose(
            [v2.Resize(image_size), v2.CenterCrop(image_size), *to_tensor]
        )

    def load(self, split: str) -> Dataset[dict[str, Any]]:
        files = self._splits.get(split, [])
        numbers = {name: number for number, name in enumerate(self._classes)}
        for path, label in files:
            if label is not None and label not in numbers:
                raise DataError(
                    f"{self._root / path}: '{label}' is not a class of the training data. {suggest(label, numbers)}"
                )
        targets = [None if label is None else numbers[label] for _, label in files]
        transform = self._train_transform if split == "train" else self._eval_transform
        return _Images(self._root, [path for path, _ in files], targets, transform)

    def info(self) -> dict[str, Any]:
        return {"num_classes": len(self._classes), "classes": self._classes, "image_shape": [3, self._size, self._size]}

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
        has_split_folders = bool(tops) and tops <= _SPLIT_FOLDERS.keys()
        if not has_split_folders and len(tops & _SPLIT_FOLDERS.keys()) > 1:
            odd = abridge(sorted(tops - _SPLIT_FOLDERS.keys()))
            raise DataError(f"dataset.root: {self._root} holds split folders, and also {odd}. Move those out.")
        splits: dict[str, list[tuple[str, str | None]]] = {}
        for path in paths:
            split, below = (
                (_SPLIT_FOLDERS.get(path[0].lower(), "train"), path[1:]) if has_split_folders else ("train", path)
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
            count = min(max(round(total * fraction), fraction > 0), len(files) - 1)
            splits.setdefault(split, []).extend(files.pop() for _ in range(count))
        splits.setdefault("train", []).extend(files)
    return {split: sorted(files) for split, files in splits.items()}


class _Images(Dataset[dict[str, Any]]):
    def __init__(self, root: Path, paths: list[str], targets: list[int | None], transform: Transform) -> None:
        self._root, self._paths, self.targets, self._transform = root, paths, targets, transform

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self._paths[index]
        return {
            "id": path,
            "image": self._transform(read_image(self._root / path, path)),
            "targets": self.targets[index],
        }
