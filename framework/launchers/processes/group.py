"""The worker processes of one node. They and their launcher talk through files in a private folder."""

import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from typing import Any, Self

from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from framework.config.resolved import Config
from framework.distributed.control.address import RendezvousAddress
from framework.distributed.control.state import DIED, is_silence
from framework.distributed.signals import STOP_SIGNALS
from framework.distributed.topology import Topology
from framework.errors import Failure, Interrupted
from framework.launchers.processes.mailbox import Mailbox
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run.deadline import TEARDOWN_SECONDS
from framework.run_folder.result import Result
from framework.run_folder.status import last_known_update
from framework.utils.imports import import_path

_POLL_SECONDS = 0.05
_FAILED_EXIT_SECONDS = 3
_EXIT_SECONDS = 60  # After success: room for exit handlers, such as an experiment tracker's upload.


class WorkerGroup:
    """Workers start at once and import what they need; they begin when they are assigned their ranks.

    This uses torchelastic's process handler but not its agent, which kills workers 30 s after a signal, mid-save.
    """

    def __init__(self, config: Config, size: int, preforked: list[PreforkedWorker]) -> None:
        self._config, self._size, self._preforked = config, size, preforked
        self._processes: list[Popen[Any] | PreforkedWorker] = []
        self._topologies: list[Topology] = []
        self._signal: int | None = None
        self._cut_short = False

    def __enter__(self) -> Self:
        self._mailbox = Mailbox(Path(tempfile.mkdtemp(prefix="lockstep-")))
        self.private_rendezvous = RendezvousAddress(file=str(self._mailbox.folder / "address.json"), one_machine=True)
        try:
            self._mailbox.write_config(self._config)
            for local_rank in range(self._size):
                self._processes.append(self._spawn(local_rank))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        for process in self._processes:
            with suppress(TimeoutExpired):  # Stuck in a driver, where not even SIGKILL reaches.
                process.wait(5)
        shutil.rmtree(self._mailbox.folder, ignore_errors=True)

    def await_ready(self) -> None:
        """Wait until every worker has done its imports, or one has ended; `wait` will then say why."""
        while not all(self._mailbox.read("ready", local_rank) for local_rank in range(self._size)):
            if any(process.poll() is not None for process in self._processes):
                return
            time.sleep(_POLL_SECONDS)

    def assign(self, topologies: list[Topology], rendezvous: RendezvousAddress) -> None:
        self._topologies = topologies
        for slot, topology in enumerate(topologies):
            self._mailbox.write("assignment", slot, {"topology": asdict(topology), "rendezvous": asdict(rendezvous)})

    def pass_on(self, number: int) -> None:
        """Hand a stop signal to the workers, which may then take as long to save as they need."""
        if self._signal == number == signal.SIGINT:
            self._cut_short = True
            self._kill()
        self._signal = number
        for process in self._processes:
            process.send_signal(number)

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> Result:
        """Wait until every worker has ended. Return the result, or raise the first failure."""
        deadline = float("inf")
        while None in (codes := [process.poll() for process in self._processes]):
            outcomes = self._outcomes()
            if self._only_frozen_remain(outcomes) or (time.monotonic() > deadline and not self._is_rescuing(codes)):
                break
            if all("failure" in outcome for outcome in outcomes):
                deadline = min(deadline, time.monotonic() + _FAILED_EXIT_SECONDS)
            elif any(codes) or any(code == 0 and not outcome for code, outcome in zip(codes, outcomes, strict=True)):
                deadline = min(deadline, time.monotonic() + TEARDOWN_SECONDS + 2)
            elif all(outcomes):
                deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
            meanwhile()
            time.sleep(_POLL_SECONDS)
        outcomes = self._outcomes()
        if all("result" in outcome for outcome in outcomes):
            return Result(outcomes[0]["result"], Path(outcomes[0]["save_dir"]))
        raise self._cause(outcomes, codes)

    def _outcomes(self) -> list[dict[str, Any]]:
        return [self._mailbox.read("outcome", local_rank) for local_rank in range(self._size)]

    def _is_rescuing(self, codes: list[int | None]) -> bool:
        asked = (self._mailbox.read("deadline", slot).get("at", 0) for slot, code in enumerate(codes) if code is None)
        return any(time.monotonic() < moment + 2 for moment in asked)

    def _only_frozen_remain(self, outcomes: list[dict[str, Any]]) -> bool:
        """The others have named it, and it has given no sign that it knows."""
        lost = {own["rank"] for outcome in outcomes if (own := outcome.get("failure")) and is_silence(own["message"])}
        unheard = [slot for slot, outcome in enumerate(outcomes) if not outcome]
        return bool(unheard) and all(
            self._topologies[slot].rank in lost and not self._mailbox.read("deadline", slot) for slot in unheard
        )

    def _cause(self, outcomes: list[dict[str, Any]], codes: list[int | None]) -> BaseException:
        if self._cut_short:
            return Interrupted(signal.SIGINT, "Stopped at once, without saving.")
        reported = [Failure(**outcome["failure"]) for outcome in outcomes if "failure" in outcome]
        wordless = {
            topology.rank: code
            for topology, code, outcome in zip(self._topologies, codes, outcomes, strict=True)
            if code is not None and not outcome
        }
        if stops := [-code for code in wordless.values() if -code in STOP_SIGNALS]:
            return Interrupted(stops[0])  # It came before the worker could handle it.
        if not reported:
            rank = next(iter(wordless), self._topologies[0].rank)
            reported = [Failure("lost", rank, socket.gethostname(), last_known_update(self._config.folder), DIED)]
        failure = reported[0]
        if failure.message == DIED and failure.rank in wordless:
            failure = replace(failure, message=_describe_exit(wordless[failure.rank]))
        return failure.as_error()

    def _spawn(self, local_rank: int) -> Popen[Any] | PreforkedWorker:
        if self._preforked:
            worker = self._preforked.pop(0)
            worker.begin(self._mailbox.folder, local_rank, os.getpid())
            return worker
        # -P and PYTHONPATH give workers the launcher's import path, whichever way that was started.
        arguments = (
            "-P",
            "-m",
            "framework.launchers.processes.worker_main",
            self._mailbox.folder,
            local_rank,
            os.getpid(),
        )
        environment = {"PYTHONPATH": import_path(), "PYTHONUNBUFFERED": "1"}
        handler = get_subprocess_handler(sys.executable, arguments, environment, "", "", local_rank)
        return handler.proc

    def _kill(self) -> None:
        """Each worker leads a process group, which holds whatever it started."""
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}, without a word. Its own output above may say why."
    cause = " If nobody sent that, it ran out of memory." if -code == signal.SIGKILL else ""
    return f"it was killed by {signal.Signals(-code).name}.{cause}"
