"""A limit on the time of a call, which stays in the calling thread.

Signals interrupt a sleep, a socket and a regular expression, which holds the interpreter's lock while it searches.
SIGALRM is left alone, since the called code may set alarms of its own, and those work only in the main thread.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self, TypeVar

T = TypeVar("T")

GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.05  # At each tick, other threads get the lock, and can send heartbeats.


class TimedOut(BaseException):
    """It passes through the called code's `except Exception`."""


class TimeLimit:
    """While it is entered, a thread watches each `call`. Entering takes far longer than a call."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._undo = seconds, ExitStack()
        self._running: tuple[float, Callable[[], None]] | None = None  # A call's deadline, and its `on_stuck`.
        self._gets_signals = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        undo, ended = self._undo, threading.Event()
        if self._gets_signals:
            undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, self._interrupt))
            undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        arguments = [threading.get_ident(), ended]
        watcher = threading.Thread(target=self._watch, args=arguments, name="lockstep-time-limit", daemon=True)
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(ended.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._running = None
        self._undo.close()

    def call(self, function: Callable[[], T], on_stuck: Callable[[], None]) -> T:
        """Raise `TimedOut` once the time is up. If the call cannot be interrupted, the thread calls `on_stuck`."""
        deadline = time.monotonic() + self._seconds
        try:
            self._running = deadline, on_stuck
            result = function()
        finally:
            self._running = None
        if time.monotonic() >= deadline:  # A bare `except` has caught the interruption, so the result means nothing.
            raise TimedOut
        return result

    def _interrupt(self, *_: object) -> None:
        if self._running and time.monotonic() >= self._running[0]:
            raise TimedOut

    def _watch(self, caller: int, ended: threading.Event) -> None:
        """The timer counts only the time spent computing, so a call that waits gets its signal from here."""
        while not ended.wait(_TICK_SECONDS):
            if not (running := self._running) or (overdue := time.monotonic() - running[0]) < 0:
                continue
            if overdue > GRACE_SECONDS:
                running[1]()
                return
            if self._gets_signals:
                signal.pthread_kill(caller, signal.SIGVTALRM)
