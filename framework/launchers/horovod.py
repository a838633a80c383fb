"""Workers that horovodrun starts: on this machine, or over ssh."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil
from pydantic import PositiveInt

from framework.config.resolved import Config
from framework.distributed.environment import without_ranks
from framework.distributed.signals import handling_stop_signals, pausing_descendants, signal_when_orphaned
from framework.errors import SettingError
from framework.factory.components import Components
from framework.launchers.base import Launcher
from framework.launchers.membership.restarts import check_elastic
from framework.launchers.nodes import check_world, has_finished, refuse_outer_ranks, workers_for
from framework.launchers.processes.prefork import PreforkedWorker
from framework.launchers.processes.remote import RemoteWorkers, remote_workers
from framework.run.finished import show_finished
from framework.run_folder.result import Result
from framework.utils.imports import import_path, require


class Horovod(Launcher):
    """Starts the workers with horovodrun.

    Args:
        workers: The number of workers. By default it is the sum of the hosts' slots.
        hosts: The number of slots on each host, by its name.
        min_workers: The fewest workers with which training goes on. It makes the job elastic.
        discovery_script: A script that prints the hosts that are present. It makes the job elastic.
        arguments: Further words for horovodrun.
    """

    def __init__(
        self,
        workers: PositiveInt | None = None,
        hosts: dict[str, PositiveInt] | None = None,
        min_workers: PositiveInt | None = None,
        discovery_script: str | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        if hosts and discovery_script:
            raise ValueError("set hosts or discovery_script, not both.")
        if min_workers and not discovery_script and len(hosts or ()) < 2:
            raise ValueError("min_workers makes the job elastic, which needs two hosts or a discovery_script.")
        self._workers, self._hosts = workers or sum((hosts or {}).values()), hosts or {}
        self._min_workers, self._script, self._arguments = min_workers, discovery_script, arguments

    @staticmethod
    def check_arguments() -> None:
        require("horovod")

    @staticmethod
    def most_workers(workers: int | None = None, hosts: dict[str, int] | None = None) -> int:
        """`training.micro_batch_size: auto` gives each rank work at this size."""
        return workers or sum((hosts or {}).values())

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        outer = refuse_outer_ranks(config)
        workers = self._workers or self._min_workers or workers_for(None, config.settings.training, components)
        check_world(workers, components)
        if is_elastic := bool(self._min_workers or self._script):
            if config.settings.run_type != "train":
                raise SettingError("launcher", "an elastic job is for training. Evaluate with launcher.hosts.")
            check_elastic(config)
        if has_finished(config, outer.restarted):
            return show_finished(config)
        with remote_workers(config) as remote, handling_stop_signals(remote.pass_on), pausing_descendants():
            output = self._run(workers, remote)
            silence = f"horovodrun ended before any worker had a result. It said:\n{output}"
            return remote.conclude(0, socket.gethostname(), silence, is_elastic)

    def _run(self, workers: int, remote: RemoteWorkers) -> str:
        worker = [sys.executable, "-P", "-m", "framework.launchers.remote_main", str(remote.mailbox.folder)]
        command = [sys.executable, "-m", "horovod.runner.launch", "--gloo", *self._options(workers), *worker]
        log = remote.mailbox.folder / "horovodrun.log"
        with log.open("wb") as output:
            # In a session of its own: at a Ctrl-C it would kill the workers before they had saved.
            process = psutil.Popen(
                command,
                env=without_ranks(os.environ) | {"PYTHONPATH": import_path()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),
            )
        try:
            remote.wait(lambda: process.poll() is not None)
        finally:
            _kill_tree(process)
        return "\n".join(log.read_text(errors="replace").strip().splitlines()[-8:])

    def _options(self, workers: int) -> list[str]:
        options = {
            "--num-proc": workers,
            "--hosts": ",".join(f"{host}:{slots}" for host, slots in self._hosts.items()),
            "--min-num-proc": self._min_workers,
            "--host-discovery-script": self._script and shlex.quote(os.path.abspath(self._script)),  # A shell runs it.
        }
        return [*(f"{name}={value}" for name, value in options.items() if value), *self._arguments]


def _kill_tree(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
