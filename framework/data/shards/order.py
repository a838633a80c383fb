"""A seeded shuffle that reads a few shards at a time, each from its start to its end."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.loading.sampler import permute
from framework.utils.seeding import key, sample_keys


class ShardOrder:
    """An epoch shuffles the shards and takes them in groups. Within a group, it shuffles windows of `buffer` samples,
    to which each shard gives its next ones. Any position is found without those before it.
    """

    def __init__(self, starts: NDArray[np.int64], buffer: int, at_once: int) -> None:
        """`starts` has each shard's first sample, and then the number of all."""
        self._starts, self._sizes, self._buffer, self._at_once = starts[:-1], np.diff(starts), buffer, at_once
        self._epoch: Any = None, None
        self._group: Any = None, None

    def __call__(self, positions: NDArray[np.int64], seed: int, epoch: int) -> NDArray[np.int64]:
        if self._epoch[0] != (seed, epoch):
            self._epoch = (seed, epoch), self._groups(key(seed, "shards", epoch))
        groups, firsts = self._epoch[1]
        numbers, samples = np.searchsorted(firsts, positions, "right") - 1, np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            if self._group[0] != (seed, epoch, number):
                self._group = (seed, epoch, number), self._shuffled(groups[number], key(seed, "windows", epoch))
            samples[numbers == number] = self._group[1][positions[numbers == number] - firsts[number]]
        return samples

    def _groups(self, seed: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
        """Return groups of shards, and where each starts. They are of one size, since a short one would mix worse."""
        shards = permute(np.arange(len(self._sizes)), len(self._sizes), seed)
        count = max(1, min(len(shards) // self._at_once, int(self._sizes.sum()) // self._buffer))
        groups = [shards[start:stop] for start, stop in pairwise(np.arange(count + 1) * len(shards) // count)]
        return groups, np.cumsum([0, *(self._sizes[group].sum() for group in groups)])

    def _shuffled(self, shards: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        sizes = self._sizes[shards].tolist()
        windows = max(1, sum(sizes) // self._buffer)
        samples = np.concatenate(
            [start + np.arange(size) for start, size in zip(self._starts[shards], sizes, strict=True)]
        )
        window_of = np.concatenate([np.arange(size) * windows // max(1, size) for size in sizes])
        return samples[np.lexsort((sample_keys(seed, samples), window_of))]  # type: ignore[arg-type]
