"""A tiny process that kills its worker if that freezes.

A frozen worker cannot end itself, and srun or mpirun would wait for it for ever. This file also runs as that process,
so it imports the standard library alone.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

MARGIN = 3  # Seconds past the heartbeat timeout: the other ranks are to name the freeze first.
_PR_SET_PDEATHSIG = 1


class Watchdog:
    def __init__(self, worker: str, heartbeat_timeout: float) -> None:
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(heartbeat_timeout), worker]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        assert self._process.stdin
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def feed(self) -> None:
        with suppress(OSError):
            self._pipe.write(b".")

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _watch(pid: int, timeout: float, worker: str) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if sys.platform == "linux":  # If Ctrl-Z has paused this process, it could not notice its worker's end.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Waits are counted, not timed, so that a job that is suspended as a whole can go on afterwards.
    silent_seconds = 0
    while os.getppid() == pid:
        if select.select([0], [], [], 1)[0]:
            if not os.read(0, 4096):
                return
            silent_seconds = 0
        elif (silent_seconds := silent_seconds + 1) >= timeout + MARGIN:
            with suppress(OSError):
                print(f"Error: {worker} is frozen: no heartbeat for {timeout:.0f} s. Killing it.", file=sys.stderr)
            os.kill(pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
