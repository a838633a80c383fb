"""The process that a launcher starts for each worker."""

import faulthandler
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from framework.distributed.control.address import RendezvousAddress
from framework.distributed.signals import signal_when_orphaned
from framework.distributed.topology import Topology
from framework.errors import Failure
from framework.launchers.processes.mailbox import Mailbox
from framework.run.deadline import limit_exit
from framework.utils.console import show_error
from framework.utils.imports import heavy_imports, import_training_libraries
from framework.utils.library_warnings import warning_once


class _Worker:
    def __init__(self, mailbox: Mailbox, local_rank: int, launcher_pid: int) -> None:
        self._mailbox, self._local_rank, self._launcher_pid = mailbox, local_rank, launcher_pid

    def run(self) -> int:
        # Imported only now, with Ctrl-C set to end these slow imports without a traceback.
        with heavy_imports():
            from framework.factory.components import Components, experiment_scope
            from framework.run.worker import run_worker

            import_training_libraries()  # Before heartbeats count, and other ranks wait.

        try:
            config = self._mailbox.read_config()
            self._adopt_rank()
            with experiment_scope(config):
                with warning_once(on_screen=False):  # The launcher has imported the same code.
                    components = Components(config)
                self._mailbox.write("ready", self._local_rank, {"pid": os.getpid()})
                assignment = self._await_assignment()
                self._adopt_rank()
                result = run_worker(
                    config,
                    components,
                    Topology(**assignment["topology"]),
                    RendezvousAddress(**assignment["rendezvous"]),
                    self._report,
                    self._ask_for_time,
                )
        except BaseException as error:
            rank = self._mailbox.read("assignment", self._local_rank).get("topology", {}).get("rank", self._local_rank)
            failure = Failure.of(error, rank, None)
            self._report(failure)
            limit_exit(failure)
            return failure.exit_code
        self._mailbox.write_outcome(self._local_rank, result)
        return 0

    def _adopt_rank(self) -> None:
        """Set the rank's variables, if they are known, before the user's modules import libraries that read them."""
        if assignment := self._mailbox.read("assignment", self._local_rank):
            os.environ.update(Topology(**assignment["topology"]).variables())

    def _await_assignment(self) -> dict[str, Any]:
        while not (assignment := self._mailbox.read("assignment", self._local_rank)):
            if self._is_orphan():
                shutil.rmtree(self._mailbox.folder, ignore_errors=True)
                os._exit(1)
            time.sleep(0.02)
        return assignment

    def _report(self, failure: Failure) -> None:
        if not self._is_orphan():
            self._mailbox.write_outcome(self._local_rank, failure)
        elif self._local_rank == 0:
            show_error(failure.as_error())
            shutil.rmtree(self._mailbox.folder, ignore_errors=True)

    def _ask_for_time(self, seconds: float) -> None:
        if not self._is_orphan():
            self._mailbox.write("deadline", self._local_rank, {"at": time.monotonic() + seconds})

    def _is_orphan(self) -> bool:
        return os.getppid() != self._launcher_pid


def work(mailbox: str, local_rank: str, launcher_pid: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal_when_orphaned(signal.SIGCONT)  # A launcher may be killed while Ctrl-Z has paused its workers.
    faulthandler.enable()  # A crash in native code then shows where it was.
    return _Worker(Mailbox(Path(mailbox)), int(local_rank), int(launcher_pid)).run()


if __name__ == "__main__":
    sys.exit(work(*sys.argv[1:]))
