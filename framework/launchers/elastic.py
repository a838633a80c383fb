"""Nodes that come and go. After each change, the workers start again from the last checkpoint."""

import signal
import time
from collections import Counter
from contextlib import ExitStack, closing

from pydantic import NonNegativeInt, PositiveInt

from framework.config.resolved import Config
from framework.console import log
from framework.distributed.meeting import Meeting
from framework.distributed.signals import handling_stop_signals
from framework.errors import Failure, Interrupted, LockstepError, RunFailed
from framework.launchers.nodes import Node, check_world, refuse_clock, refuse_unimportable, workers_for
from framework.launchers.rendezvous import Rendezvous, Round
from framework.launchers.spares import Spare
from framework.launchers.workers import WorkerGroup
from framework.parts import Parts
from framework.records import admission
from framework.records.result import Result
from framework.records.status import read_status
from framework.run.training import show_finished
from framework.training.loop import TIME_LIMIT

_ARRIVAL_SECONDS = 10  # Workers have done their imports before their node joins a round.
_STANDBY_DELAY = 3  # Seconds: the next workers' imports must not slow the start of these.


class Elastic:
    """Trains while at least `min_nodes` are present. Every node runs the same command."""

    def __init__(
        self,
        max_nodes: PositiveInt,
        min_nodes: PositiveInt = 1,
        nproc_per_node: PositiveInt | None = None,
        max_restarts: NonNegativeInt = 20,
    ) -> None:
        if min_nodes > max_nodes:
            raise ValueError(f"min_nodes ({min_nodes}) is more than max_nodes ({max_nodes}).")
        self._min_nodes, self._max_nodes = min_nodes, max_nodes
        self._requested, self._max_restarts = nproc_per_node, max_restarts

    def launch(self, config: Config, parts: Parts, spares: list[Spare]) -> Result:
        if config.settings.checkpoint.resume is False:
            message = "false would make each node that joins start over. Move the folder, or set another env.save_dir."
            raise config.error("checkpoint.resume", message)
        if config.settings.run_type != "train":
            raise config.error("launcher", "elastic is for training. Evaluate with local or static.")
        refuse_clock(config)
        refuse_unimportable(config)
        workers = workers_for(self._requested, config, parts)
        check_world(self._max_nodes * workers, config, parts)
        if admission.admit(config, restarted=False).finished:
            return show_finished(config)
        with closing(Rendezvous(config.folder.live, self._min_nodes, self._max_nodes)) as rendezvous:
            node = _ElasticNode(config, rendezvous, workers, self._max_nodes, spares)
            with closing(node), handling_stop_signals(node.on_signal):
                return node.run(RestartPolicy(self._max_restarts))


class RestartPolicy:
    def __init__(self, max_restarts: int) -> None:
        self._left = max_restarts
        self._seen: Counter[tuple[object, ...]] = Counter()

    def refusal(self, failure: Failure) -> str | None:
        """Why not to start again after this failure, if there is a reason."""
        self._left -= 1
        # An exception may move with its sample to another rank. A rank that dies may be bad luck, but not three times.
        lost = failure.kind == "lost"
        key = (lost, failure.update, failure.host if lost else None)
        self._seen[key] += 1
        if self._seen[key] > (2 if lost else 1) and not (lost and failure.update is None):
            return "The job has failed at this update before, so a restart would not help."
        return "launcher.max_restarts is used up." if self._left < 0 else None


class _ElasticNode:
    def __init__(
        self, config: Config, rendezvous: Rendezvous, workers: int, max_nodes: int, spares: list[Spare]
    ) -> None:
        self._spares = spares
        self._config, self._rendezvous, self._workers, self._max_nodes = config, rendezvous, workers, max_nodes
        self._active: WorkerGroup | None = None
        self._standby: tuple[WorkerGroup, ExitStack] | None = (
            None  # Most of a restart is imports; these have done them.
        )
        self._leaving: int | None = None

    def run(self, policy: RestartPolicy) -> Result:
        while True:
            self._ensure_standby().await_ready()
            members = self._join()
            if members is None:
                return show_finished(self._config)
            try:
                return self._attempt(members)
            except Interrupted as stop:
                if self._leaving:
                    raise Interrupted(self._leaving, str(stop)) from None
                if stop.exit_code == 128 + TIME_LIMIT:
                    raise
            except RunFailed as error:
                if self._leaving:
                    raise
                if reason := policy.refusal(error.failure):
                    log.warning(reason)
                    raise
                log.warning(f"{error}\nGoing on from the last checkpoint, with the nodes that remain.")

    def on_signal(self, number: int) -> None:
        """This node leaves, once the job has saved. The others go on without it."""
        self._leaving = number
        if self._active is None:
            raise Interrupted(number)
        self._active.pass_on(number)

    def close(self) -> None:
        if self._standby:
            self._standby[1].close()

    def _ensure_standby(self) -> WorkerGroup:
        if self._standby is None:
            stack = ExitStack()
            self._standby = stack.enter_context(WorkerGroup(self._config, self._workers, self._spares)), stack
        return self._standby[0]

    def _join(self) -> Round | None:
        """None if other nodes finish the run meanwhile."""
        began, timeout = time.monotonic(), self._config.settings.distributed.timeout

        def keep_waiting() -> bool:
            nonlocal began
            if read_status(self._config.folder).get("state") == "running":
                began = time.monotonic()  # The job is full. A spare node waits for as long as it runs.
            if (waited := time.monotonic() - began) > timeout:
                raise LockstepError(
                    f"fewer than launcher.min_nodes nodes came in {timeout:.0f} s (distributed.timeout)."
                )
            if waited > 10:
                log.info(f"Waiting for launcher.min_nodes nodes; {waited:.0f} s of {timeout:.0f} s.")
            return not admission.admit(self._config, restarted=True).finished

        return self._rendezvous.next_round(keep_waiting)

    def _attempt(self, members: Round) -> Result:
        assert self._standby
        (group, stack), self._standby = self._standby, None
        began = checked = time.monotonic()
        regrouping = False

        def meanwhile() -> None:
            nonlocal checked, regrouping
            if time.monotonic() - checked < 0.5:
                return
            checked = time.monotonic()
            if checked - began > _STANDBY_DELAY:
                self._ensure_standby()
            if not regrouping and members.nodes < self._max_nodes and self._rendezvous.nodes_waiting():
                log.info("A node is waiting to join. Saving, to go on with it.")
                regrouping = True
                group.pass_on(signal.SIGUSR1)

        log.info(f"This is node {members.node} of {members.nodes}.")
        address_file = str(self._config.folder.live / f"elastic-{members.name}.json")
        meeting = Meeting(None, address_file, members.nodes == 1, job="elastic", arrival_timeout=_ARRIVAL_SECONDS)
        with stack:
            self._active = group
            try:
                group.assign(Node(members.node, members.nodes, self._workers, restarted=True).topologies(), meeting)
                return group.wait(meanwhile)
            finally:
                self._active = None
