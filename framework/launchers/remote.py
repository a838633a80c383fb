"""Workers that an engine starts, maybe on other machines. They and their launcher talk through the run folder."""

import math
import shutil
import signal
import socket
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from framework.config.resolved import Config
from framework.errors import Failure, Interrupted
from framework.launchers.mailbox import Mailbox
from framework.records.result import Result
from framework.records.status import last_known_update
from framework.run.worker import TEARDOWN_SECONDS

_POLL_SECONDS = 0.1


class RemoteWorkers:
    """The launcher's side; `remote_main` is the workers'. Their output is shown here as if they were local."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.mailbox = Mailbox(config.folder.live / f"workers-{uuid.uuid4().hex[:12]}")
        self.signal: int | None = None
        self._shown: Counter[Path] = Counter()

    def __enter__(self) -> Self:
        try:
            self.mailbox.write_config(self._config)
        except OSError as error:
            message = f"cannot write to {self._config.folder.root}: {error.strerror}."
            raise self._config.error("env.save_dir", message) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._show_output()
        shutil.rmtree(self.mailbox.folder, ignore_errors=True)

    def pass_on(self, number: int) -> None:
        """Hand a stop signal to the workers, which may then take as long to save as they need."""
        if self.signal == number == signal.SIGINT:
            raise Interrupted(number, "Stopped at once, without saving.")
        self.signal = number
        self.mailbox.write("signal", "all", {"number": number})

    def wait(self, has_ended: Callable[[], bool], is_doomed: Callable[[], bool] = lambda: False) -> None:
        """Until the workers have ended. Once they are doomed, they have only the time for their teardown."""
        deadline = math.inf
        while not has_ended() and time.monotonic() < deadline:
            if is_doomed():
                deadline = min(deadline, time.monotonic() + TEARDOWN_SECONDS + 2)
            self._show_output()
            time.sleep(_POLL_SECONDS)

    def conclude(self, silent_rank: int, silence: str) -> Result:
        """Return the result or raise the failure. `silence` describes an end of which no worker has said anything."""
        outcomes = self.mailbox.read_all("outcome")
        if finished := [outcome for outcome in outcomes if "result" in outcome]:
            return Result(finished[0]["result"], Path(finished[0]["save_dir"]))
        if outcomes:  # The ranks of a round agree on the cause. In an elastic job, earlier ones left earlier rounds.
            raise Failure(**outcomes[-1]["failure"]).as_error()
        if self.signal:
            raise Interrupted(self.signal)
        update = last_known_update(self._config.folder)
        raise Failure("lost", silent_rank, socket.gethostname(), update, silence).as_error()

    def _show_output(self) -> None:
        for suffix, stream in (("out", sys.stdout), ("err", sys.stderr)):
            for path in sorted(self.mailbox.folder.glob(f"*.{suffix}")):
                with suppress(OSError), path.open("rb") as file:  # Opened anew, so that a network disk looks again.
                    file.seek(self._shown[path])
                    lines = b"".join(line for line in file if line.endswith(b"\n"))
                    self._shown[path] += len(lines)
                    stream.write(lines.decode(errors="replace"))
                    stream.flush()
