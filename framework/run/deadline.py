"""How long a worker may take to end."""

import faulthandler
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from framework.errors import Failure

TEARDOWN_SECONDS = 6  # After a failure. The main thread may be in a collective or a download that never returns.
FINISHED_TEARDOWN_SECONDS = 120
_FAILED_EXIT_SECONDS = 10


def limit_exit(failure: Failure) -> None:
    """Limit how long a failed rank's process may take to exit. A stuck collective can block gloo's destructor.

    That runs after the teardown, and maybe as Python shuts down, when only faulthandler's thread is still at work.
    """
    if failure.kind != "interrupted":  # The exit code would become 1, and a scheduler would not requeue the job.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_FAILED_EXIT_SECONDS, file=nowhere, exit=True)


class Deadline:
    """Ends the process if it has not torn down in time."""

    def __init__(self, on_fatal_error: Callable[[Failure], None], tell_launcher: Callable[[float], None]) -> None:
        self._on_fatal_error, self._tell_launcher = on_fatal_error, tell_launcher
        self._timer: threading.Timer | None = None

    def start(self, failure: Failure, seconds: float = TEARDOWN_SECONDS) -> None:
        """Start the timer, in place of any earlier one."""
        self.close()
        self._timer = threading.Timer(seconds, self._expire, [failure])
        self._timer.daemon = True
        self._timer.start()

    def extend(self, failure: Failure, seconds: float) -> None:
        """A launcher would otherwise end this worker soon after another has ended."""
        self.start(failure, seconds)
        with suppress(OSError):
            self._tell_launcher(seconds)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def _expire(self, failure: Failure) -> None:
        try:
            self._on_fatal_error(failure)
        finally:
            os._exit(failure.exit_code)
