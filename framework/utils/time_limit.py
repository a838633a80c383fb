"""A limit on the time of a call, which stays in the calling thread.

Signals interrupt a sleep, a socket and a regular expression, which holds the interpreter's lock while it searches.
SIGALRM is left alone, since the called code may set alarms of its own, and those work only in the main thread.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

T = TypeVar("T")

GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.05  # At each tick, other threads get the lock, and can send heartbeats.


class TimedOut(BaseException):
    """It passes through the called code's `except Exception`."""


def call_within(seconds: float, function: Callable[[], T], on_stuck: Callable[[], None]) -> T:
    """Raise `TimedOut` after `seconds`. If the call cannot be interrupted, another thread calls `on_stuck`."""
    deadline, is_running, ended = time.monotonic() + seconds, True, threading.Event()
    caller = threading.current_thread()
    gets_signals = caller is threading.main_thread()

    def interrupt(*_: object) -> None:
        if is_running and time.monotonic() >= deadline:
            raise TimedOut

    def watch() -> None:
        if ended.wait(seconds):
            return
        if gets_signals and caller.ident:
            signal.pthread_kill(caller.ident, signal.SIGVTALRM)
        if not ended.wait(GRACE_SECONDS):
            on_stuck()

    with ExitStack() as undo:
        if gets_signals:
            undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, interrupt))
            undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        watcher = threading.Thread(target=watch, name="lockstep-time-limit", daemon=True)
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(ended.set)
        try:
            result = function()
        finally:
            is_running = False
    if time.monotonic() >= deadline:  # A bare `except` has caught the interruption, so the result means nothing.
        raise TimedOut
    return result
