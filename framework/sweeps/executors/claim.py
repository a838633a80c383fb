"""A process's claim on the trials that it has yet to start."""

import os
import time
import uuid
from contextlib import suppress

from framework.run_folder.lock import RunLock
from framework.sweeps.ledger import SweepFolder

_LOCK_SECONDS = 120


class Claim:
    """While its lock file is fresh, the trials whose `runner` is its name show as queued."""

    def __init__(self, folder: SweepFolder) -> None:
        self.name = uuid.uuid4().hex[:8]
        self._folder = folder.runner(self.name)
        self._lock = RunLock(self._folder, _LOCK_SECONDS, None)
        self._lock.take()
        self._renewed = time.monotonic()

    def renew_if_due(self) -> None:
        if time.monotonic() - self._renewed > _LOCK_SECONDS / 10:
            self._renewed = time.monotonic()
            self._lock.renew()

    def close(self) -> None:
        self._lock.release()
        with suppress(OSError):
            (self._folder.live / "hold.lock").unlink(missing_ok=True)
            os.removedirs(self._folder.live)
