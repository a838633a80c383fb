"""Which samples each update sees, and how they are split into micro-batches. Nothing here keeps state."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from framework.distributed.fixed_order import block_of
from framework.utils.seeding import key, mix

_BLOCK = 8192  # Positions computed at once: enough to hide NumPy's cost a call, and independent of the dataset's size.
_ROUNDS = 8

Shuffle = Callable[[NDArray[np.int64], int, int], NDArray[np.int64]]  # From positions, the seed and the epoch.


class SampledBatch(NamedTuple):
    """The batch of one update."""

    epoch: int
    samples: NDArray[np.int64]
    draws: Any  # With the epoch, what keys each sample's augmentation: its index, unless an epoch can hold it twice.
    ends_epoch: bool


class Sampler(Protocol):
    updates_per_epoch: int

    def batch(self, update: int) -> SampledBatch: ...


class BatchSampler:
    """An epoch is a sequence of `num_samples` positions, and each update takes the next `batch_size` of them."""

    def __init__(
        self,
        num_samples: int,
        batch_size: int,
        seed: int | None,
        weights: NDArray[np.float64] | None = None,
        drop_last: bool = False,
        shuffle: Shuffle | None = None,
    ) -> None:
        """Without a `seed`, samples keep their order. With `weights`, they are drawn with replacement."""
        self.num_samples, self.batch_size, self._seed = num_samples, batch_size, seed
        self._shuffle = shuffle
        self._end = num_samples - num_samples % batch_size * drop_last
        self.updates_per_epoch = -(-self._end // batch_size)
        self._cumulative = None if weights is None else np.cumsum(weights)
        self._block: tuple[tuple[int, int], NDArray[np.int64]] | None = None

    def batch(self, update: int) -> SampledBatch:
        (epoch, positions), samples = self.positions(update), self.samples(update)
        draws = samples if self._cumulative is None else positions
        return SampledBatch(epoch, samples, draws, positions.stop == self._end)

    def positions(self, update: int) -> tuple[int, range]:
        """The epoch, from 0, and the positions in it. Updates count from 1."""
        epoch, step = divmod(update - 1, self.updates_per_epoch)
        start = step * self.batch_size
        return epoch, range(start, min(start + self.batch_size, self.num_samples))

    def samples(self, update: int) -> NDArray[np.int64]:
        epoch, positions = self.positions(update)
        size = self.batch_size * max(1, _BLOCK // self.batch_size)
        start = positions.start // size * size
        if self._block is None or self._block[0] != (epoch, start):
            self._block = (epoch, start), self._draw(epoch, np.arange(start, min(start + size, self.num_samples)))
        return self._block[1][positions.start - start : positions.stop - start]

    def _draw(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._seed is None:
            return positions
        if self._cumulative is None and self._shuffle:
            return self._shuffle(positions, self._seed, epoch)
        if self._cumulative is None:
            return permute(positions, self.num_samples, key(self._seed, "order", epoch))
        bits = mix(mix(positions.astype(np.uint64)) + np.uint64(key(self._seed, "draw", epoch)))
        uniform = (bits >> np.uint64(11)) / 2.0**53
        return np.searchsorted(self._cumulative, uniform * self._cumulative[-1], side="right")


def permute(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Return where a shuffle of range(size) sends `positions`, without making the shuffle.

    A Feistel network permutes the next power of four; values that land past `size` go through it again.
    NumPy's own shuffles need memory for the whole epoch, and may change between its versions.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(key(seed, number)) for number in range(_ROUNDS)]

    def network(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left, right = values >> half, values & mask
        for round_key in round_keys:
            left, right = right, left ^ (mix(right + round_key) & mask)
        return (left << half) | right

    # The last few stragglers cost as many NumPy calls as a whole block, so a small network is tabled.
    domain = 4 ** int(half)
    step = network(np.arange(domain, dtype=np.uint64)).__getitem__ if domain <= 2 * _BLOCK else network
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        values[pending] = step(values[pending])
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@dataclass(frozen=True)
class MicroBatchSplitter:
    """Splits a batch into micro-batches, and assigns them to the ranks in turn."""

    micro_batch_size: int | None
    rank: int
    world_size: int
    ordered: int | None = (
        None  # Under a fixed order, the micro-batches of a full batch. Ranks then take blocks of them.
    )

    def split(self, size: int) -> list[range]:
        if self.micro_batch_size:
            bounds = [*range(0, size, self.micro_batch_size), size]
        else:
            count = min(self.world_size, size)
            bounds = [-(-size * number // count) for number in range(count + 1)]
        return [range(start, stop) for start, stop in pairwise(bounds)]

    def count(self, size: int) -> int:
        """The length of `split`. A batch size that stands for all of the data may be too large to list."""
        return -(-size // self.micro_batch_size) if self.micro_batch_size else min(self.world_size, size)

    def lengths(self, size: int) -> set[int]:
        """The sizes that occur in `split`."""
        if self.micro_batch_size:
            return {min(size, self.micro_batch_size), size % self.micro_batch_size} - {0}
        return set(map(len, self.split(size)))

    def own(self, micro_batches: list[range]) -> dict[int, range]:
        """This rank's micro-batches, by their number in the batch."""
        return {number: micro_batches[number] for number in self._numbers(self.rank, len(micro_batches))}

    def accumulation_steps(self, micro_batches: list[range]) -> int:
        """Return how many forward passes every rank makes."""
        return len(self._numbers(0, len(micro_batches)))

    def _numbers(self, rank: int, count: int) -> range:
        if self.ordered is None:
            return range(rank, count, self.world_size)
        block = block_of(rank, self.world_size, self.ordered)
        return range(block.start, min(block.stop, count))
