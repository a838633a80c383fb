"""Real processes with deadlines, and a way to find whatever they leave behind."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
TRAIN = str(BIN / "train")
DEADLINE = 150
MARK = "LOCKSTEP_TEST_MARK"


def new_mark():
    """All have one length, so one can be written over another."""
    return uuid.uuid4().hex


class Command:
    """A started command. Its descendants inherit a mark in their environment, which finds them even as orphans."""

    def __init__(self, arguments, folder, env=None):
        self.mark = new_mark()
        self._log = Path(folder) / f".output-{self.mark}"
        program, *words = arguments
        words = [str(word) for word in words]
        env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}, MARK: self.mark}
        if callable(program):  # A WarmTrain.
            self.process = program(words, folder, env, self._log)
            return
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(program), *words],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def last_lines(self):
        return "\n".join(self.output.strip().splitlines()[-3:])

    def wait(self, deadline=DEADLINE):
        try:
            return self.process.wait(deadline)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"Still running after {deadline} s:\n{self.output}") from None

    def expect(self, code=0, deadline=DEADLINE):
        assert self.wait(deadline) == code, f"Exit code {self.process.returncode}:\n{self.output}"
        return self.output

    def members(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def signal_all(self, number):
        for process in self.members():
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        for _ in range(20):
            if not self.members():
                break
            self.signal_all(signal.SIGKILL)
            time.sleep(0.02)
        self.process.wait()

    def assert_leaves_nothing(self, within=3):
        wait_until(lambda: not self.members(), within, lambda: f"Left: {[p.cmdline() for p in self.members()]}")


def wait_until(condition, deadline=DEADLINE, explain=lambda: "The condition never held."):
    end = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < end, explain()
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
