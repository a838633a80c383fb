"""Holding out a part of each class of a folder. Files with the same key stay in one split."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, compress
from typing import Any

from framework.data.builder import held_out_count
from framework.data.datasets.class_folders import File
from framework.data.folds import Fold

Splits = dict[str, list[File]]
Key = Callable[[File], Any]  # A hash, so that the choice is random and yet the same for every seed.


def hold_out(splits: Splits, fractions: Mapping[str, float], key: Key) -> Splits:
    """`fractions` of each class move from the training split to others."""
    if not any(fractions.values()):
        return {split: sorted(files) for split, files in ({name: list[File]() for name in fractions} | splits).items()}
    divided = {split: list(files) for split, files in splits.items() if split != "train"}
    for groups in _by_class(splits.get("train", []), key).values():
        total = len(groups)
        for split, fraction in fractions.items():
            count = held_out_count(fraction, total, len(groups))
            divided.setdefault(split, []).extend(chain.from_iterable(groups.pop() for _ in range(count)))
        divided.setdefault("train", []).extend(chain.from_iterable(groups))
    return {split: sorted(files) for split, files in divided.items()}


def with_fold(splits: Splits, fold: Fold, key: Key) -> Splits:
    """Each class is spread evenly over the folds."""
    by_class = _by_class([*splits.get("train", []), *splits.get("val", [])], key)
    groups = [group for label in sorted(by_class) for group in by_class[label]]
    in_val = fold.mask(len(groups))
    train, val = (sorted(chain.from_iterable(compress(groups, mask))) for mask in (~in_val, in_val))
    return splits | {"train": train, "val": val}


def with_namesakes(keys: Mapping[str, str]) -> dict[str, str]:
    """Give files such as `a.png` and `a.jpg` one key, and their copies too, since one is often made from the other."""
    lower: dict[str, str] = {}  # A key -> a smaller one of its group.

    def least(key: str) -> str:
        while key in lower:
            key = lower[key]
        return key

    first: dict[str, str] = {}
    for path, key in keys.items():
        low, high = sorted((least(key), least(first.setdefault(os.path.splitext(path)[0], key))))
        if low != high:
            lower[high] = low
    return {path: least(key) for path, key in keys.items()}


def _by_class(files: Iterable[File], key: Key) -> dict[str, list[list[File]]]:
    """Groups of files, in the order of their keys. A group whose files are in several classes counts for the first."""
    groups: dict[Any, list[File]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    by_class: dict[str, list[list[File]]] = {}
    for _, group in sorted(groups.items()):
        by_class.setdefault(min(file.label or "" for file in group), []).append(group)
    return by_class
