"""Workers that an engine starts, maybe on other machines. They and their launcher talk through the run folder."""

import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from framework.config.resolved import Config
from framework.errors import Failure, Interrupted, SettingError
from framework.launchers.processes.mailbox import Mailbox
from framework.run.deadline import TEARDOWN_SECONDS
from framework.run_folder.result import Result
from framework.run_folder.status import last_known_update
from framework.utils.console import log

_POLL_SECONDS = 0.1


@contextmanager
def shared_folder(config: Config) -> Iterator[Path]:
    """A temporary one in the run folder. Its name lets a later launcher on this host remove a killed one's."""
    live, prefix = config.folder.live, f"launcher@{socket.gethostname()}@"
    try:
        live.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}@", dir=live, ignore_cleanup_errors=True)
    except OSError as error:
        raise SettingError("env.save_dir", f"cannot write to {config.folder.root}: {error.strerror}.") from None
    for other in live.glob(f"{prefix}*"):
        if not psutil.pid_exists(int(other.name.split("@")[2])):
            shutil.rmtree(other, ignore_errors=True)
    with folder as name:
        yield Path(name)


@contextmanager
def remote_workers(config: Config) -> Iterator["RemoteWorkers"]:
    with shared_folder(config) as folder:
        workers = RemoteWorkers(config, Mailbox(folder))
        try:
            yield workers
        finally:
            workers.show_output()


class RemoteWorkers:
    """The launcher's side; `remote_main` is the workers'. Their output is shown here as if they were local."""

    def __init__(self, config: Config, mailbox: Mailbox) -> None:
        self._config, self.mailbox = config, mailbox
        self.signal: int | None = None
        self._shown: Counter[Path] = Counter()
        mailbox.write_config(config)

    def pass_on(self, number: int) -> None:
        """Hand a stop signal to the workers, which may then take as long to save as they need."""
        if self.signal == number == signal.SIGINT:
            raise Interrupted(number, "Stopped at once, without saving.")
        self.signal = number
        self.mailbox.write("signal", "all", {"number": number})

    def wait(self, has_ended: Callable[[], bool], is_doomed: Callable[[], bool] = lambda: False) -> None:
        """Wait until the workers have ended. Once they are doomed, they have only the time for their teardown."""
        deadline = math.inf
        while not has_ended() and time.monotonic() < deadline:
            if is_doomed():
                deadline = min(deadline, time.monotonic() + TEARDOWN_SECONDS + 2)
            self.show_output()
            time.sleep(_POLL_SECONDS)

    def results(self) -> list[Result]:
        outcomes = self.mailbox.read_all("outcome")
        return [Result(outcome["result"], Path(outcome["save_dir"])) for outcome in outcomes if "result" in outcome]

    def conclude(self, silent_rank: int, silent_host: str, silence: str, is_elastic: bool = False) -> Result:
        """Return the result or raise the failure. `silence` describes an end of which no worker has said anything."""
        failures = [Failure(**item["failure"]) for item in self.mailbox.read_all("outcome") if "failure" in item]
        if (results := self.results()) and (is_elastic or not failures):
            for failure in failures:
                log.warning(f"A worker left the job: {failure}")
            return results[0]
        if failures:  # The ranks of a round agree on the cause. In an elastic job, earlier ones left earlier rounds.
            raise failures[-1].as_error()
        if self.signal:
            raise Interrupted(self.signal)
        update = last_known_update(self._config.folder)
        raise Failure("lost", silent_rank, silent_host, update, silence).as_error()

    def show_output(self) -> None:
        for suffix, stream in (("out", sys.stdout), ("err", sys.stderr)):
            for path in sorted(self.mailbox.folder.glob(f"*.{suffix}")):
                with suppress(OSError), path.open("rb") as file:  # Opened anew, so that a network disk looks again.
                    file.seek(self._shown[path])
                    lines = b"".join(line for line in file if line.endswith(b"\n"))
                    self._shown[path] += len(lines)
                    stream.write(lines.decode(errors="replace"))
                    stream.flush()
