"""Sorting an update's samples, so that each micro-batch holds texts of a like length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.data.loading.sampler import SampledBatch, Sampler


@dataclass(frozen=True)
class Lengths:
    """Stands for a list that would take too long to make."""

    measure: Callable[[int], int]

    def __getitem__(self, index: int) -> int:
        return self.measure(index)


class SortingSampler:
    """The longest come first, so that the later micro-batches fit into the memory that the first has freed."""

    def __init__(self, sampler: Sampler, dataset: Any, interleaved_size: int | None = None) -> None:
        """Where ranks take blocks of micro-batches, give their size, so that each block gets long and short ones."""
        self._interleaved_size = interleaved_size
        self._sampler, self._dataset, self.updates_per_epoch = sampler, dataset, sampler.updates_per_epoch

    def batch(self, update: int) -> SampledBatch:
        batch, lengths = self._sampler.batch(update), self._dataset.lengths
        order = np.argsort([-int(lengths[index]) for index in batch.samples.tolist()], kind="stable")
        if size := self._interleaved_size:
            count = len(order) // size
            # Sorting their numbers by the last bit first gives 0, 4, 2, 6, 1, 5, 3, 7.
            turns = sorted(range(count), key=lambda number: f"{number:b}"[::-1])
            order[: count * size] = order[: count * size].reshape(count, size)[turns].ravel()
        return batch._replace(samples=batch.samples[order], draws=np.asarray(batch.draws)[order])
