"""Data loaders: from a split to this rank's local batch for each update."""

import functools
from collections.abc import Generator, Iterator
from itertools import count
from typing import NamedTuple, Protocol

from framework.contracts import Batch
from framework.data.loading.batches import LocalBatch, MicroBatch, SampleReader, with_fillers
from framework.data.loading.sampler import MicroBatchSplitter, Sampler
from framework.data.loading.transforms import Transform
from framework.data.loading.workers import WorkerPool


class Position(NamedTuple):
    """How many whole epochs, and how many batches of the next, are done."""

    epoch: int = 0
    batch: int = 0


class DataLoader(Protocol):
    @property
    def updates_per_epoch(self) -> int | None: ...

    def local_batches(self, start: Position, epochs: int | None) -> Generator[LocalBatch, None, None]:
        """Yield batches from `start` until `epochs` whole epochs are done, all from one set of loader workers."""

    def first_epoch_forever(self) -> Generator[LocalBatch, None, None]:
        """For evaluations: between two of them, loader workers stay, with the first batches of the next in hand."""


class IndexedLoader:
    """For a dataset with a length: any batch can be read at once, with nothing replayed."""

    def __init__(
        self,
        reader: SampleReader,
        sampler: Sampler,
        splitter: MicroBatchSplitter,
        pool: WorkerPool,
        transforms: Transform | None = None,
    ) -> None:
        self._read, self._pool = functools.partial(_read_local_batch, reader, sampler, splitter, transforms), pool
        self.updates_per_epoch = sampler.updates_per_epoch

    def local_batches(self, start: Position, epochs: int | None) -> Generator[LocalBatch, None, None]:
        first = start.epoch * self.updates_per_epoch + start.batch + 1
        last = None if epochs is None else epochs * self.updates_per_epoch
        return self._pool.values(functools.partial(_produce, self._read, first, last))

    def first_epoch_forever(self) -> Generator[LocalBatch, None, None]:
        return self._pool.values(functools.partial(_produce_again, self._read, self.updates_per_epoch))


def _produce(
    read: functools.partial[LocalBatch], first: int, last: int | None, worker: int, workers: int
) -> Iterator[LocalBatch]:
    return map(read, count(first + worker, workers) if last is None else range(first + worker, last + 1, workers))


def _produce_again(
    read: functools.partial[LocalBatch], updates: int, worker: int, workers: int
) -> Iterator[LocalBatch]:
    return (read(1 + turn % updates) for turn in count(worker, workers))


def _read_local_batch(
    reader: SampleReader,
    sampler: Sampler,
    splitter: MicroBatchSplitter,
    transforms: Transform | None,
    update: int,
) -> LocalBatch:
    epoch, samples, draws, ends_epoch = sampler.batch(update)

    def read(span: slice) -> Batch:
        indices = samples[span].tolist()
        return reader.read_batch(indices, epoch, indices if draws is samples else draws[span])

    def read_micro_batch(number: int, span: range) -> MicroBatch:
        batch, before = read(own := slice(span.start, span.stop)), (span.start - 1) % len(samples)
        if transforms:
            batch = transforms(batch, lambda: read(slice(before, before + 1)), (update,), number)
        return MicroBatch(number, batch, samples[own].tolist())

    spans = splitter.split(len(samples))
    micro_batches = [read_micro_batch(number, span) for number, span in splitter.own(spans).items()]
    template = micro_batches[0] if micro_batches else read_micro_batch(0, spans[0])
    return LocalBatch(
        with_fillers(micro_batches, template, splitter.accumulation_steps(spans)), len(samples), ends_epoch
    )
