"""What a Ray actor runs, and the process that `launcher=horovod` has horovodrun start."""

import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

from framework.distributed.control.address import RendezvousAddress
from framework.distributed.environment import read_topology
from framework.distributed.signals import STOP_SIGNALS
from framework.distributed.topology import Topology
from framework.errors import Failure
from framework.launchers.processes.mailbox import Mailbox
from framework.launchers.processes.prefork import ELASTIC_STARTS, preforked_workers
from framework.utils.console import screen_output
from framework.utils.imports import heavy_imports, import_training_libraries


def work(folder: str, topology: Topology) -> int:
    mailbox, name = Mailbox(Path(folder)), uuid.uuid4().hex[:12]
    _send_output_to(mailbox.folder / name)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # Ray blocks Ctrl-C in all that it starts.
    faulthandler.enable()
    try:
        with heavy_imports():
            from framework.factory.components import Components, experiment_scope
            from framework.launchers.membership.horovod_elastic import follow_horovodrun
            from framework.run.worker import run_worker

            import_training_libraries()
        config = mailbox.read_config()
        is_main_process = topology.rank == 0 and not config.quiet
        with (
            preforked_workers(ELASTIC_STARTS if topology.is_elastic else 0) as preforked,
            experiment_scope(config),
            screen_output(is_main_process),
        ):
            os.environ.update(topology.variables())
            threading.Thread(target=_await_signal, args=[mailbox], name="lockstep-signal", daemon=True).start()
            if topology.is_elastic:
                result = follow_horovodrun(config, Components(config), topology, preforked)
            else:
                rendezvous = RendezvousAddress(
                    None, str(mailbox.folder / "address.json"), topology.one_machine, topology.job
                )
                on_fatal_error = functools.partial(mailbox.write_outcome, name)
                result = run_worker(config, Components(config), topology, rendezvous, on_fatal_error)
    except BaseException as error:
        failure = Failure.of(error, topology.rank, None)
        mailbox.write_outcome(name, failure)
        return failure.exit_code
    mailbox.write_outcome(name, result)
    return 0


def _send_output_to(stem: Path) -> None:
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        with stem.with_suffix(suffix).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdout, sys.stderr = (open(number, "w", 1, "utf-8", "replace", closefd=False) for number in (1, 2))  # noqa: SIM115


def _await_signal(mailbox: Mailbox) -> None:
    while not (wanted := mailbox.read_all("signal")):
        time.sleep(0.2)
    os.kill(os.getpid(), wanted[0]["number"])


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], read_topology()))
