"""From an exception to a message and an exit code."""

import signal
from collections.abc import Callable

from framework.console import show_error
from framework.errors import Interrupted, LockstepError


def exit_code_of(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except (LockstepError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, LockstepError | Interrupted) else Interrupted(signal.SIGINT)
        show_error(error)
        return error.exit_code
