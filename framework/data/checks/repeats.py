"""Telling copies of a sample from inputs that repeat by nature. Each input is a column of hashes, one for each sample.

Samples that are alike by chance are no leak: new data will repeat them just as often. Copies are one.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.utils.seeding import mix

Hashes = NDArray[np.uint64]

_FEW_VALUES, _MOST_VALUES, _SAMPLES_A_VALUE = 20, 100, 10  # These say when an input tells the samples apart by itself.
_DISAGREEING = 0.25  # Copies have one target. If so many of the repeated inputs have several, they are no copies.
_DEVIATIONS = 4


class Contents(NamedTuple):
    ids: Hashes  # Equal for samples with equal inputs.
    repeat_by_nature: bool


def hashed(values: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in values]), "<u8")


def joined(columns: Sequence[Hashes]) -> Hashes:
    ids = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        ids = mix(ids * np.uint64(3) + column + np.uint64(1))
    return ids


def distinct(hashes: NDArray[Any]) -> NDArray[Any]:
    """Sorted. Asked for the values alone, NumPy takes a way that is several times slower for hashes."""
    return np.unique(hashes, return_counts=True)[0]


def has_few_values(columns: Sequence[Hashes], ids: Hashes) -> bool:
    """Whether the samples would repeat about as often as they do if each column were drawn by itself."""
    size, counts = len(ids), _counts(ids)
    if len(counts) == size:
        return False
    by_chance = 1.0
    for column in columns:
        values = _counts(column)
        # Such a column explains any repeat, so only its number of values can tell.
        if len(values) > max(0.9 * len(counts), _FEW_VALUES, min(size / _SAMPLES_A_VALUE, _MOST_VALUES)):
            return False
        by_chance *= _chance_of_a_match(values)
    return by_chance >= _chance_of_a_match(counts) / 2


def targets_differ(ids: Hashes, targets: Hashes) -> bool:
    """Whether samples with equal inputs are often separate observations."""
    repeated = np.count_nonzero(_counts(ids) > 1)
    _, first = np.unique(joined([ids, targets]), return_index=True)
    return bool(repeated and np.count_nonzero(_counts(ids[first]) > 1) >= _DISAGREEING * repeated)


def told_apart(ids: Hashes) -> Hashes:
    """Each sample gets a hash of its own. Sorting the samples changes only which of some equal ones gets which."""
    order = np.argsort(ids, kind="stable")
    turns = np.empty(len(ids), np.uint64)
    turns[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return joined([ids, turns])


def copies_among(held_out: Hashes, train: Contents) -> tuple[float, int]:
    """The share of the held-out samples that are copies of training samples, and the index of the first."""
    shared = np.isin(held_out, train.ids)
    share, first = float(shared.mean()), int(shared.argmax())
    if not train.repeat_by_nature:
        return share, first
    # A new sample meets an equal one about as often as a training sample meets another.
    usual = 1 - np.count_nonzero(_counts(train.ids) == 1) / len(train.ids)
    noise = math.sqrt(usual * (1 - usual) * (1 / len(held_out) + 1 / len(train.ids)))
    return (float((share - usual) / (1 - usual)) if share > usual + _DEVIATIONS * noise else 0.0), first


def _counts(values: Hashes) -> NDArray[np.intp]:
    return np.unique(values, return_counts=True)[1]


def _chance_of_a_match(counts: NDArray[np.intp]) -> float:
    size = float(counts.sum())
    return float((counts * (counts - 1.0)).sum() / (size * (size - 1)))
