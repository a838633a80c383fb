"""The signals that ask a run to save and stop."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Python lets only the main thread handle signals; elsewhere this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS if in_main_thread}
    if before.get(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        del before[signal.SIGHUP]
    try:
        for number in before:
            signal.signal(number, lambda received, _: handler(received))
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def acknowledge(number: int, plan: str) -> None:
    """Say that a signal has come. Its handler may have interrupted logging, so this writes directly."""
    again = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
    with suppress(OSError):
        os.write(2, f"\nGot {signal.Signals(number).name}: {plan}.{again}\n".encode())


def signal_when_orphaned(number: int) -> None:
    """Have the kernel send this process a signal when its parent dies. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


@contextmanager
def pausing_descendants() -> Iterator[None]:
    """Ctrl-Z reaches only the terminal's own process group, and workers have theirs."""

    def pause(*_: object) -> None:
        paused = psutil.Process().children(recursive=True)
        _send(paused, signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # It returns at `fg`.
        signal.signal(signal.SIGTSTP, pause)
        _send(paused, signal.SIGCONT)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTSTP, pause)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
