"""Named barriers, work on rank zero, the first failure, and an agreed place to pause: the same for every backend."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from framework.distributed.control import stacks
from framework.distributed.control.address import RendezvousAddress
from framework.distributed.control.client import LocalClient, SocketClient
from framework.distributed.control.state import Delivery, Limits, Message
from framework.distributed.topology import Topology
from framework.errors import Failure, LockstepError
from framework.utils.console import EVERY_RANK, FILE_ONLY, log

T = TypeVar("T")

SAVE_ONLY = 0  # In place of a signal number: pause to save, then go on.
_BROKEN_CONNECTION = re.compile(r"gloo|nccl|horovod|connection (closed|reset)|broken pipe|Dist\w*Error", re.IGNORECASE)


class Coordinator:
    """Its methods are for the thread that made it, except `receive`, `report` and `accept_failure`: the client's."""

    def __init__(
        self, topology: Topology, limits: Limits, rendezvous: RendezvousAddress | None, shared: dict[str, Any]
    ) -> None:
        self.topology, self.limits, self.rendezvous = topology, limits, rendezvous
        self.rank, self.world_size = topology.rank, topology.world_size
        self.update: int | None = None  # The update in hand, for messages.
        self.failure: Failure | None = None
        self._on_failure: list[Callable[[Failure], None]] = []
        self._thread = threading.get_ident()
        self._changed = threading.Condition()
        self._released: list[Any] | None = None
        self._alone_in: str | None = None
        self._no_timeout = self._has_left = False
        self._barriers_passed = self._safe_points_passed = 0
        self._holding = False
        self._wanted_pause: int | None = None
        self._pauses: dict[int, int] = {}  # Safe point -> signal.
        self.client = (
            SocketClient(self, limits, topology, rendezvous, shared) if rendezvous else LocalClient(self, limits)
        )

    def gather(self, name: str, value: Any = None) -> list[Any]:
        """A barrier that hands every rank's `value`, which must be JSON, to all.

        Neighbours with equal values share one in the message. Where all differ, the cost is the square of the ranks.
        """
        return self._arrive(name, value, "all")

    def deal(self, name: str, value: Any, function: Callable[[list[Any]], Sequence[T]]) -> T:
        """Rank 0 gets every rank's `value`, and `function` makes of them an answer for each."""
        values = self._arrive(name, value, "rank 0")
        answers = self.run_alone(name, lambda: function(values)) if self.rank == 0 else None
        answer: T = self._arrive(f"{name}, answered", answers, "each")[0]
        return answer

    def _arrive(self, name: str, value: Any, to: Delivery) -> list[Any]:
        if self._alone_in:
            raise LockstepError(
                f"barrier '{name}' was entered inside '{self._alone_in}', which one rank runs alone. Remove it."
            )
        with self._changed:
            self._released = None
            self.client.send({"type": "arrive", "name": name, "value": value, "to": to})
            self._changed.wait_for(lambda: self._released is not None or self.failure)
            if self._released is None:
                self.raise_failure()
            assert self._released is not None
            self._barriers_passed += 1
            return self._released

    def barrier(self, name: str) -> None:
        self.gather(name)

    def on_rank_zero(self, name: str, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 while the others wait. All get its JSON result, or its failure."""
        result: T = self.gather(name, self.run_alone(name, function) if self.rank == 0 else None)[0]
        return result

    def run_alone(self, name: str, function: Callable[[], T]) -> T:
        """Run what the other ranks do not: a barrier inside it could never complete, so it raises."""
        self._alone_in = name
        try:
            return function()
        finally:
            self._alone_in = None

    @contextmanager
    def no_timeout(self) -> Iterator[None]:
        """However long this takes, it is not a hang. Heartbeats still count."""
        self._no_timeout = True
        try:
            yield
        finally:
            self._no_timeout = False

    def request_pause(self, signal_number: int) -> None:
        """Safe in a signal handler: the request is sent from the next safe point."""
        self._wanted_pause = self._wanted_pause or signal_number

    def safe_point(self) -> int | None:
        """Every rank passes the same sequence of these. At one of them, all get the signal of a requested pause.

        Unless a pause is being agreed on, nothing is sent.
        """
        with self._changed:
            if (wanted := self._wanted_pause) is not None:
                self._wanted_pause, self._holding = None, True
                self.client.send({"type": "pause", "signal": wanted})
            if self._holding:
                self._changed.wait_for(lambda: not self._holding or self.failure)
            self.raise_failure()
            self._safe_points_passed += 1
            pause = self._pauses.pop(self._safe_points_passed, None)
            if wanted and not pause:
                self.request_pause(wanted)  # It may have crossed a decision about a mere save.
            return pause

    def on_failure(self, action: Callable[[Failure], None]) -> None:
        """Have `action` called once, from whichever thread first learns of a failure."""
        with self._changed:
            self._on_failure.append(action)
            if self.failure:
                action(self.failure)

    def fail(self, error: BaseException) -> Failure:
        """Tell the other ranks of `error`. Return the job's first failure, which may be another rank's."""
        own = Failure.of(error, self.rank, self.update)
        with self._changed:
            if self.world_size > 1 and own.kind == "error" and _BROKEN_CONNECTION.search(own.message):
                # Most likely the echo of another rank's end: give the cause time to arrive.
                self._changed.wait_for(lambda: self.failure, timeout=3)
            if not self.failure:
                self.client.send({"type": "fail", "failure": vars(own)})
                self._changed.wait_for(lambda: self.failure, timeout=2)
            self.accept_failure(own)
            assert self.failure
            return self.failure

    def leave(self) -> None:
        """The job has passed its last barrier. From here on, another rank's end is no failure."""
        self._has_left = True
        self.client.send({"type": "leave"})

    def close(self) -> None:
        self.leave()
        self.client.close()

    def receive(self, message: Message) -> None:
        with self._changed:
            match message["type"]:
                case "release":
                    self._released = [value for value, count in message["runs"] for _ in range(count)]
                case "hold":
                    self._holding = True
                    self.client.send({"type": "position", "passed": self._safe_points_passed})
                case "resume":
                    self._holding = False
                    self._pauses[message["at"]] = self._pauses.get(message["at"]) or message["signal"]
                case "failed":
                    self.accept_failure(Failure(**message["failure"]))
                case "beat" if "notice" in message:
                    log.warning(message["notice"], extra=EVERY_RANK if self.topology.local_rank == 0 else FILE_ONLY)
            self._changed.notify_all()

    def report(self) -> Message:
        """A heartbeat: how far this rank has got, where it is, and whether it waits or may take any time."""
        found = stacks.whereabouts(self._thread)
        moves = self._barriers_passed + self._safe_points_passed
        return {
            **found,
            "type": "beat",
            "moves": moves,
            "no_timeout": self._no_timeout or found["no_timeout"],
        }

    def accept_failure(self, failure: Failure) -> None:
        with self._changed:
            if self.failure or self._has_left:
                return
            self.failure = failure
            if failure.kind == "stuck":
                log.error(
                    f"The Python stack of rank {self.rank}:\n{stacks.format_stack(self._thread)}", extra=FILE_ONLY
                )
            log.error(f"{failure.traceback}{failure}", extra=FILE_ONLY)
            for action in self._on_failure:
                action(failure)
            self._changed.notify_all()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure.as_error()
