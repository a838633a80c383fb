"""What commands share: bad arguments and other errors become a message and an exit code."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from framework.errors import ConfigError, Interrupted, LockstepError, full_disk
from framework.utils.console import show_error
from framework.utils.telemetry import without_telemetry


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. Settings are written key=value; see `{self.prog} --help`.")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number above zero, not '{text}'")
    return int(text)


def exit_code_of(command: Callable[[], int | None]) -> int:
    try:
        with without_telemetry():
            code = command() or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As in `lockstep list | head`.
        _discard_output()
        return 128 + signal.SIGPIPE
    except (LockstepError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, LockstepError | Interrupted) else Interrupted(signal.SIGINT)
        show_error(error)
        return error.exit_code
    except Exception as caught:
        if not (no_room := full_disk(caught)):
            raise
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
            no_room.filename = no_room.filename or "The command's output"
        show_error(no_room)
        return no_room.exit_code


def _discard_output() -> None:
    """Drop unwritten output. Python would otherwise try to write it again when it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
