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

    def __init__(self, sampler: Sampler, dataset: Any) -> None:
        self._sampler, self._dataset, self.updates_per_epoch = sampler, dataset, sampler.updates_per_epoch

    def batch(self, update: int) -> SampledBatch:
        batch, lengths = self._sampler.batch(update), self._dataset.lengths
        order = np.argsort([-int(lengths[index]) for index in batch.samples.tolist()], kind="stable")
        return batch._replace(samples=batch.samples[order], draws=np.asarray(batch.draws)[order])
