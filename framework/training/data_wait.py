"""The share of the time that goes to waiting for data."""

import time
from collections.abc import Iterator

from framework.data.loading.batches import LocalBatch
from framework.distributed.control.coordinator import Coordinator
from framework.utils.console import log

HINT_SHARE = 0.3
HINT_SECONDS = 10.0  # No hint is given until the waits add up to this.


class DataWait:
    """Evaluations and saves are left out, and so is the first update, which starts the loader workers."""

    def __init__(self, coordinator: Coordinator, remedy: str | None) -> None:
        self._coordinator, self._remedy = coordinator, remedy
        self._waited = self._spent = self._waited_in_all = 0.0
        self._began = self._arrived = 0.0
        self._updates = 0

    def next(self, local_batches: Iterator[LocalBatch]) -> LocalBatch:
        self._began = time.perf_counter()
        local_batch = next(local_batches)
        self._arrived = time.perf_counter()
        return local_batch

    def end_update(self) -> None:
        self._updates += 1
        if self._updates > 1:
            self._waited += self._arrived - self._began
            self._spent += time.perf_counter() - self._began

    def take_share(self) -> float:
        """Return the share of the rank that has waited most since the last call. Every rank calls this."""
        waits = self._coordinator.gather("time spent waiting for data", [self._waited, self._spent])
        shares = [waited / spent if spent else 0.0 for waited, spent in waits]
        rank = shares.index(max(shares))
        self._waited_in_all += waits[rank][0]
        self._waited = self._spent = 0.0
        if self._remedy and shares[rank] > HINT_SHARE and self._waited_in_all > HINT_SECONDS:
            who = f"Rank {rank}" if len(shares) > 1 else "Training"
            log.info(f"Hint: {who} waits for data {shares[rank]:.0%} of the time. {self._remedy}")
            self._remedy = None
        return shares[rank]
