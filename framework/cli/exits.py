"""From an exception to a message and an exit code."""

import os
import signal
import sys
from collections.abc import Callable

from framework.console import show_error
from framework.errors import Interrupted, LockstepError


def exit_code_of(command: Callable[[], int | None]) -> int:
    try:
        code = command() or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As in `lockstep list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (LockstepError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, LockstepError | Interrupted) else Interrupted(signal.SIGINT)
        show_error(error)
        return error.exit_code
