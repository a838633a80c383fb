"""`train` commands that are forked from a process which has imported torch, since that is most of a short run's time.

Each is a real process with a session, signals and an ordinary exit of its own. Tests of start-up use the plain command.
"""

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from framework.cli import train
from framework.utils.imports import heavy_imports, import_training_libraries
from tests.support.processes import MARK, ROOT, TRAIN, new_mark, wait_until


class WarmTrain:
    """Give it to `start` in place of the program. `prefix` is a command that enters a test host."""

    def __init__(self, prefix, imports=()):
        self._server = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__, *imports],
            cwd=ROOT,
            env=os.environ | {MARK: new_mark()},
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    @property
    def pid(self):
        return self._server.pid

    def __call__(self, words, folder, env, log):
        print(json.dumps([words, str(folder), env, str(log)]), file=self._server.stdin, flush=True)
        return _Forked(log)

    def close(self):
        self._server.stdin.close()
        self._server.wait(60)


class _Forked:
    """What tests use of a `Popen`."""

    def __init__(self, log):
        self._log = log
        self.pid = int(wait_until(lambda: _read(log, "pid")))

    def poll(self):
        return int(code) if (code := _read(self._log, "code")) else None

    returncode = property(poll)

    def wait(self, timeout=30):
        try:
            return int(wait_until(lambda: _read(self._log, "code"), timeout))
        except AssertionError:
            raise subprocess.TimeoutExpired(TRAIN, timeout) from None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read(log, fact):
    path = Path(f"{log}.{fact}")
    return path.read_text() if path.exists() else ""


def _serve():
    """It returns only in a forked process, which is then the command."""
    with heavy_imports():
        import framework.launchers.start  # noqa: F401

        import_training_libraries()
        for module in sys.argv[1:]:
            importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            words, folder, env, log = json.loads(line)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if command := os.fork():
                Path(f"{log}.code").write_text(str(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])))
                os._exit(0)
            _become_command(words, folder, env, log)
            return
    os._exit(0)


def _become_command(words, folder, env, log):
    os.setsid()
    os.chdir(folder)
    # /proc shows the environment that a process began with, so the mark is written over the one there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), env[MARK].encode(), len(env[MARK]))
    os.environ.update(env)
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    sys.argv = [TRAIN, *words]
    Path(f"{log}.pid").write_text(str(os.getpid()))


if __name__ == "__main__":
    _serve()
    code = train.main()  # A forked worker never returns from here, and ends as Python does.
    if os.environ.get("LAB_QUICK_EXIT"):  # Unloading torch takes as long as a short run.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
