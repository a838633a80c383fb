"""A member of a job whose members come and go. After each change, its workers start again from what they saved."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Protocol

from framework.config.resolved import Config
from framework.distributed.control.address import RendezvousAddress
from framework.distributed.signals import handling_stop_signals, pausing_descendants
from framework.distributed.topology import Topology
from framework.errors import Failure, Interrupted, LockstepError, RunFailed, SettingError
from framework.launchers.nodes import has_finished, refuse_clock, refuse_unimportable
from framework.launchers.processes.group import WorkerGroup
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run.finished import show_finished
from framework.run_folder.result import Result
from framework.run_folder.status import read_status
from framework.training.trainer import TIME_LIMIT
from framework.utils.console import log

_STANDBY_DELAY = 3  # Seconds: the next workers' imports must not slow the start of these.


@dataclass(frozen=True)
class Round:
    topologies: list[Topology]  # Each of this member's workers has one.
    address: RendezvousAddress


class Membership(Protocol):
    def next_round(self, keep_waiting: Callable[[], bool], lost_rank: int | None) -> Round | None: ...
    def has_changed(self) -> bool: ...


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


def check_elastic(config: Config) -> None:
    if config.settings.checkpoint.resume is False:
        message = "false would make each node that joins start over. Move the folder, or set another env.save_dir."
        raise SettingError("checkpoint.resume", message)
    refuse_clock(config)
    refuse_unimportable(config)


def take_part(
    config: Config, membership: Membership, workers: int, restarts: int, preforked: list[PreforkedWorker]
) -> Result:
    with (
        closing(_Member(config, membership, workers, preforked)) as member,
        handling_stop_signals(member.on_signal),
        pausing_descendants(),
    ):
        return member.run(RestartPolicy(restarts))


class _Member:
    def __init__(self, config: Config, membership: Membership, workers: int, preforked: list[PreforkedWorker]) -> None:
        self._config, self._membership, self._workers, self._preforked = config, membership, workers, preforked
        self._active: WorkerGroup | None = None
        self._standby: tuple[WorkerGroup, ExitStack] | None = None  # They have done their imports: most of a restart.
        self._leaving: int | None = None

    def run(self, policy: RestartPolicy) -> Result:
        lost_rank = None
        while True:
            self._ensure_standby().await_ready()
            members, lost_rank = self._join(lost_rank), None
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
                log.warning(f"{error}\nGoing on, with the nodes that remain.")
                lost_rank = error.failure.rank if error.failure.kind == "lost" else None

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
            self._standby = stack.enter_context(WorkerGroup(self._config, self._workers, self._preforked)), stack
        return self._standby[0]

    def _join(self, lost_rank: int | None) -> Round | None:
        """Join the next round, or return None if other nodes finish the run meanwhile."""
        began, timeout = time.monotonic(), self._config.settings.distributed.timeout
        checked, notice = -math.inf, 10.0

        def keep_waiting() -> bool:
            nonlocal began, checked, notice
            if time.monotonic() - checked < 1:
                return True
            checked = time.monotonic()
            if read_status(self._config.folder).get("state") == "running":
                began = checked  # The job is full. A spare node waits for as long as it runs.
            if (waited := checked - began) > timeout:
                raise LockstepError(f"too few nodes came to go on with in {timeout:.0f} s (distributed.timeout).")
            if waited > notice:
                notice *= 2
                log.info(f"Waiting for more nodes; {waited:.0f} s of {timeout:.0f} s.")
            return not has_finished(self._config, restarted=True)

        return self._membership.next_round(keep_waiting, lost_rank)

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
            if not regrouping and self._membership.has_changed():
                log.info("A node is waiting to join or leave. Saving, to go on with the new set.")
                regrouping = True
                group.pass_on(signal.SIGUSR1)

        with stack:
            self._active = group
            try:
                group.assign(members.topologies, members.address)
                return group.wait(meanwhile)
            finally:
                self._active = None
