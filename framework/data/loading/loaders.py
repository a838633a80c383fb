"""From a split to this rank's share of each batch."""

import functools
from collections.abc import Generator, Iterator
from itertools import count
from typing import NamedTuple, Protocol

from framework.data.loading.batches import Piece, SampleReader, Share, with_fillers
from framework.data.loading.sampler import Dealer, Plan
from framework.data.loading.workers import Loader


class Position(NamedTuple):
    """How many whole epochs, and how many batches of the next, are done."""

    epoch: int = 0
    batch: int = 0


class Feed(Protocol):
    @property
    def updates_per_epoch(self) -> int | None: ...

    def shares(self, start: Position, epochs: int | None) -> Generator[Share, None, None]:
        """From `start` until `epochs` whole epochs are done. One set of loader workers serves them all."""

    def first_epoch_forever(self) -> Generator[Share, None, None]:
        """For evaluations: between two of them, loader workers stay, with the first batches of the next in hand."""


class IndexedFeed:
    """For a dataset with a length: any batch can be read at once, with nothing replayed."""

    def __init__(self, reader: SampleReader, plan: Plan, dealer: Dealer, loader: Loader) -> None:
        self._read, self._loader = functools.partial(_read_share, reader, plan, dealer), loader
        self.updates_per_epoch = plan.updates_per_epoch

    def shares(self, start: Position, epochs: int | None) -> Generator[Share, None, None]:
        first = start.epoch * self.updates_per_epoch + start.batch + 1
        last = None if epochs is None else epochs * self.updates_per_epoch
        return self._loader.values(functools.partial(_produce, self._read, first, last))

    def first_epoch_forever(self) -> Generator[Share, None, None]:
        return self._loader.values(functools.partial(_produce_again, self._read, self.updates_per_epoch))


def _produce(
    read: functools.partial[Share], first: int, last: int | None, worker: int, workers: int
) -> Iterator[Share]:
    return map(read, count(first + worker, workers) if last is None else range(first + worker, last + 1, workers))


def _produce_again(read: functools.partial[Share], updates: int, worker: int, workers: int) -> Iterator[Share]:
    return (read(1 + turn % updates) for turn in count(worker, workers))


def _read_share(reader: SampleReader, plan: Plan, dealer: Dealer, update: int) -> Share:
    epoch, samples, draws, ends_epoch = plan.batch(update)

    def read_piece(number: int, span: range) -> Piece:
        indices = samples[span.start : span.stop].tolist()
        own = indices if draws is samples else draws[span.start : span.stop]
        return Piece(number, reader.read_batch(indices, epoch, own), indices)

    spans = dealer.cut(len(samples))
    pieces = [read_piece(number, span) for number, span in dealer.own(spans).items()]
    spare = pieces[0] if pieces else read_piece(0, spans[0])
    return Share(with_fillers(pieces, spare, dealer.rounds(spans)), len(samples), ends_epoch)
