"""Commands that are forked from a process which has imported torch, since that is most of a short run's time.

Each is a real process with a session, signals and an ordinary exit of its own. Tests of start-up use the plain command,
and so do tests that set a variable which a library reads when it is imported, or that move the command's folder.
"""

import atexit
import ctypes
import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from framework.utils.imports import heavy_imports, import_training_libraries
from tests.support.processes import MARK, ROOT, TRAIN, new_mark, wait_until

# What every run imports, and what runs with pretrained kinds of model import as well.
_EVERY_RUN = ("cli.train", "config.composition.compose", "launchers.start", "launchers.local", "run.worker")
MODEL_LIBRARIES = ("torchvision", "torchmetrics", "timm", "transformers.modeling_utils", "peft", "pandas")
# Unloading torch takes a fork 0.6 s. With these variables, a command and its workers end after their exit handlers.
NO_UNLOADING = {"LAB_NO_UNLOADING": 1}
_FIRST_ENV = dict(os.environ)  # Before any test has patched it.


class WarmTrain:
    """Give it to `start` in place of `train`. `prefix` is a command that enters a test host."""

    def __init__(self, prefix, imports=(), env=os.environ):
        self._env = env | {MARK: new_mark()}
        self._server = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__, *imports],
            cwd=ROOT,
            env=self._env,
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    @property
    def pid(self):
        return self._server.pid

    def __call__(self, words, folder, env, log):
        return self.python([TRAIN, *words], folder, env, log)

    def python(self, words, folder, env, log):
        """Give it to `start` in place of `python`, before a script or `-m MODULE`."""
        # Only the changes are sent, so that the variables which `prefix` has set stay.
        changes = {name: env.get(name) for name in env | self._env if env.get(name) != self._env.get(name)}
        print(json.dumps([words, os.path.abspath(folder), changes, os.path.abspath(log)]), file=self._server.stdin)
        self._server.stdin.flush()
        return _Forked(log)

    def close(self):
        self._server.stdin.close()
        self._server.wait(60)


@functools.cache
def shared(*imports):
    """The one that all tests of this process use. It ends with this process, which closes its input."""
    return WarmTrain([], ["tests.support.unflushed", *imports], _FIRST_ENV)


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
    """It returns only in a forked process, with the arguments for Python that this is to run."""
    with heavy_imports():
        import_training_libraries()
        for module in [*(f"framework.{name}" for name in _EVERY_RUN), *sys.argv[1:]]:
            importlib.import_module(module)
    signal.signal(signal.SIGCHLD, _reap)
    for line in sys.stdin:
        if os.fork() == 0:
            words, folder, changes, log = json.loads(line)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if command := os.fork():
                Path(f"{log}.code").write_text(str(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])))
                os._exit(0)
            _become_command(folder, changes, log)
            return words
    os._exit(0)


def _reap(*_):
    """To ignore the signal would reap them too, but their CPU time would then count for no process."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _become_command(folder, changes, log):
    import numpy as np
    import torch

    os.setsid()
    os.chdir(folder)
    # /proc shows the environment that a process began with, so the mark is written over the one there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), changes[MARK].encode(), len(changes[MARK]))
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if changes.get("PYTHONPATH"):
        sys.path[1:1] = changes["PYTHONPATH"].split(os.pathsep)
    # Forks with the same random state would hide whatever a run fails to seed.
    np.random.seed()
    torch.default_generator.seed()
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    Path(f"{log}.pid").write_text(str(os.getpid()))


def _run(words):
    """As Python runs a module or a script. A forked worker never returns from here, and ends as Python does."""
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == TRAIN:
        from framework.cli import train

        sys.argv = words
        code = train.main()
        if os.environ.get("LAB_QUICK_EXIT"):  # Unloading torch takes as long as a short run.
            sys.stdout.flush()
            os._exit(code)
        sys.exit(code)
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def _main():
    code = None

    @atexit.register  # Before the libraries register theirs, so that it runs after those.
    def end_without_unloading():
        if isinstance(code, int) and os.environ.get("LAB_NO_UNLOADING"):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    try:
        _run(_serve())
    except SystemExit as ending:
        code = ending.code
        raise


if __name__ == "__main__":
    _main()
