"""A training loader that can stop cutting its batches in the course of a run."""

from collections.abc import Callable, Generator

from framework.data.loading.batches import LocalBatch
from framework.data.loading.loaders import DataLoader, Position


class SwitchingLoader:
    """A whole batch is one micro-batch. Rank 0 trains on it, and the others run it as a filler."""

    def __init__(self, cut: DataLoader, build_whole: Callable[[], DataLoader]) -> None:
        self._cut, self._build_whole = cut, build_whole
        self.updates_per_epoch, self.first_epoch_forever = cut.updates_per_epoch, cut.first_epoch_forever

    def local_batches(self, start: Position, epochs: int | None) -> Generator[LocalBatch, None, None]:
        self._position, self._epochs = start, epochs
        self._batches = self._cut.local_batches(start, epochs)
        try:
            while latest := next(self._batches, None):
                self._latest = latest
                yield latest
                epoch, batch = self._position
                self._position = Position(epoch + 1) if self._latest.ends_epoch else Position(epoch, batch + 1)
        finally:
            self._batches.close()

    def switch(self) -> LocalBatch:
        """Read the batch in hand again, whole, as all after it will be. Every rank calls this."""
        self._batches.close()
        self._batches = self._build_whole().local_batches(self._position, self._epochs)
        self._latest = next(self._batches)
        return self._latest
