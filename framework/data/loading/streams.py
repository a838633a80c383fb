"""Iterable datasets, whose length is known only once they end."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset

from framework.contracts import Batch
from framework.data.loading.batches import LocalBatch, MicroBatch, SampleReader, summarise, with_fillers
from framework.data.loading.loaders import Position
from framework.data.loading.sampler import MicroBatchSplitter
from framework.data.loading.transforms import Transform
from framework.data.loading.workers import WorkerPool
from framework.distributed.backends.base import Backend
from framework.errors import DataError

Produced = (
    tuple[str, list[MicroBatch]] | None
)  # How the worker's stream began, and the rank's micro-batches of one batch.

SELF_SHARDING = (
    "Lockstep deals a stream's items to ranks and loader workers itself, so __iter__ must give the same items "
    "everywhere. Remove any use of get_worker_info or the rank. To split files among ranks, "
    "define shard(num_shards, index)."
)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def stream_items(reader: SampleReader, stream: Any, epoch: int, shard: int) -> Iterator[Any]:
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    reader.seed_for(epoch, shard, "open")
    items = iter(stream)
    for position in count():
        reader.seed_for(epoch, shard, position)
        try:
            yield next(items)
        except StopIteration:
            return


@dataclass(frozen=True)
class StreamReader:
    """Every loader worker of a rank walks the rank's stream, and finishes only the items of its own batches."""

    reader: SampleReader
    batch_size: int
    splitter: MicroBatchSplitter
    sharded: bool  # Each rank has a stream of its own, rather than its part of every batch of one stream.
    transforms: Transform | None = None

    def produce(
        self, start: Position, epochs: int | None, again: bool, worker: int, workers: int
    ) -> Iterator[Produced]:
        """Yield each batch, and None after each epoch. With `again`, every epoch is the first."""
        turns = count()
        while epochs is None or start.epoch < epochs:
            for finish in self._batches(start):
                if next(turns) % workers == worker:
                    yield finish()
            if next(turns) % workers == worker:
                yield None
            start = Position(start.epoch + (not again))

    def _batches(self, start: Position) -> Iterator[Callable[[], Produced]]:
        """Yield, for each batch that is left in the epoch, the work that makes it."""
        spans = self.splitter.split(self.batch_size)
        own, stream, shard, stride = self.splitter.own(spans), self.reader.dataset, 0, self.batch_size
        if self.sharded:
            if not own:
                return
            # Only ranks that get micro-batches get shards, or some shards would never be read.
            shard = self.splitter.rank
            stream, stride = stream.shard(min(len(spans), self.splitter.world_size), shard), 0
            for number, span in own.items():
                own[number] = range(stride, stride := stride + len(span))
        items, opening = stream_items(self.reader, stream, start.epoch, shard), ""

        def finish(chunk: list[Any], offset: int) -> Produced:
            parts = {number: span for number, span in own.items() if span.start < len(chunk)}
            return opening, [
                self._micro_batch(number, chunk, span, offset, start.epoch, shard) for number, span in parts.items()
            ]

        for batch in count():
            if not (chunk := list(islice(items, stride))):
                return
            opening = opening or summarise(chunk[0])
            if batch >= start.batch:
                yield functools.partial(finish, chunk, batch * stride)

    def _micro_batch(
        self, number: int, chunk: list[Any], span: range, offset: int, epoch: int, shard: int
    ) -> MicroBatch:
        positions = range(offset + span.start, offset + min(span.stop, len(chunk)))
        items = [self._finish(chunk[position - offset], epoch, shard, position) for position in positions]
        batch, before = self.reader.join(items), (span.start - 1) % len(chunk)

        def previous() -> Batch:
            return self.reader.join([self._finish(chunk[before], epoch, shard, offset + before)])

        if self.transforms:
            batch = self.transforms(batch, previous, (epoch, shard, offset), number)
        return MicroBatch(number, batch, list(positions))

    def _finish(self, item: Any, epoch: int, shard: int, position: int) -> Any:
        self.reader.seed_for(epoch, shard, position, "process")
        process = getattr(self.reader.dataset, "process", None)
        return process(item) if process else item


class StreamLoader:
    """Ranks compare what they have read before each batch, so that an epoch ends for all at once."""

    updates_per_epoch = None

    def __init__(self, reader: StreamReader, pool: WorkerPool, backend: Backend, drop_last: bool = False) -> None:
        self._reader, self._pool, self._backend, self._drop_last = reader, pool, backend, drop_last

    def local_batches(self, start: Position, epochs: int | None) -> Generator[LocalBatch, None, None]:
        return self._local_batches(start, epochs, again=False)

    def first_epoch_forever(self) -> Generator[LocalBatch, None, None]:
        return self._local_batches(Position(), None, again=True)

    def _local_batches(self, start: Position, epochs: int | None, again: bool) -> Generator[LocalBatch, None, None]:
        with closing(self._pool.values(functools.partial(self._reader.produce, start, epochs, again))) as produced:
            while epochs is None or start.epoch < epochs:
                yield from self._epoch(self._own_micro_batches(produced), start)
                start = Position(start.epoch + (not again))

    def _epoch(self, own: Iterator[list[MicroBatch]], start: Position) -> Iterator[LocalBatch]:
        # A resume first reads past the finished part of the epoch.
        with self._pool.coordinator.no_timeout() if start.batch else nullcontext():
            first = next(own, [])
        local_batch = self._kept(self._agree(first), own)
        if local_batch is None:
            raise DataError(
                f"the {self._reader.reader.split} stream has no batch {start.batch + 1} in epoch "
                f"{start.epoch + 1}. Its __iter__ must start afresh each time, with the same items."
            )
        while local_batch:
            following = self._kept(self._agree(next(own, [])), own)
            yield local_batch._replace(ends_epoch=following is None)
            local_batch = following

    def _kept(self, local_batch: LocalBatch | None, own: Iterator[list[MicroBatch]]) -> LocalBatch | None:
        """Skip short batches. Once one shard has ended, every batch is short."""
        while self._drop_last and local_batch and local_batch.size < self._reader.batch_size:
            local_batch = self._agree(next(own, []))
        return local_batch

    def _own_micro_batches(self, produced: Iterator[Produced]) -> Iterator[list[MicroBatch]]:
        """Up to the end of this rank's epoch."""
        first_opening = None
        while batch := next(produced):
            opening, micro_batches = batch
            first_opening = first_opening or opening
            if opening != first_opening:
                raise DataError(f"loader workers see different streams: {first_opening} and {opening}. {SELF_SHARDING}")
            yield micro_batches

    def _agree(self, micro_batches: list[MicroBatch]) -> LocalBatch | None:
        sizes = self._pool.coordinator.gather(
            "next batch of the stream", [len(micro_batch.indices) for micro_batch in micro_batches]
        )
        if not any(sizes):
            return None
        template = micro_batches[0] if micro_batches else None
        if not all(sizes):
            source = next(rank for rank, own in enumerate(sizes) if own)
            template = self._backend.share(template, source)
        assert template
        return LocalBatch(with_fillers(micro_batches, template, max(map(len, sizes))), sum(map(sum, sizes)), False)
