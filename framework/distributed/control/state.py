"""Rank 0's view of the job: barriers, heartbeats, the first failure, and where to pause.

Messages go in and out as dicts, and time as an argument, so all of this can be tested without processes.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from framework.errors import Failure, FailureKind, abridge

Message = dict[str, Any]
# This says who gets a barrier's values. With "each", rank 0 gave one for each rank.
Delivery = Literal["all", "rank 0", "each"]
Send = Callable[[Message, Iterable[int] | None], None]  # To these ranks, or to all.
_BEATS_A_SECOND = 256


@dataclass(frozen=True)
class Limits:
    heartbeat_timeout: float
    timeout: float
    arrival: float  # How long to wait for a rank to start.
    ranks: int = 1

    @property
    def beat(self) -> float:
        """Seconds between heartbeats. Rank 0 reads them in the process that trains, so many ranks beat less often."""
        return min(max(1.0, self.ranks / _BEATS_A_SECOND), self.heartbeat_timeout / 5)


@dataclass
class _Member:
    host: str
    silence: float = 0.0
    # From its last heartbeat: `moves` grows as it gets on; the rest is described in `Coordinator.report`.
    report: Message = field(default_factory=dict)
    left: bool = False


class JobState:
    def __init__(
        self,
        world_size: int,
        local_size: int,
        limits: Limits,
        send: Send,
        update: Callable[[], int | None],
    ) -> None:
        self._world_size, self._local_size, self._limits = world_size, local_size, limits
        self._send = send
        self._update = update  # Rank 0's. Ranks move together, so it is nearer than a dead rank's last heartbeat.
        self.members: dict[int, _Member] = {}
        self.failure: Failure | None = None
        self._barrier = ""
        self._arrived: dict[int, Any] = {}
        self._pause: int | None = None  # The signal of a pause being agreed on; 0 asks for a save only.
        self._positions: dict[int, int] = {}
        self._stalled = 0.0
        self._next_notice = 0.0
        self._moved()

    def join(self, rank: int, host: str) -> None:
        self.members[rank] = _Member(host)

    def receive(self, rank: int, message: Message) -> None:
        member = self.members[rank]
        member.silence = 0.0
        if self.failure:
            return
        match message["type"]:
            case "beat":
                if message["moves"] != member.report.get("moves") and len(self.members) == self._world_size:
                    self._moved()
                member.report = message
            case "arrive":
                self._arrive(rank, message["name"], message["value"], message["to"])
            case "pause":
                is_new, self._pause = self._pause is None, self._pause or message["signal"]
                if is_new:
                    self._broadcast({"type": "hold"})
            case "position":
                self._note_position(rank, message["passed"])
            case "fail":
                self.fail(Failure(**message["failure"]))
            case "leave":
                member.left = True

    def disconnected(self, rank: int) -> None:
        if not self.members[rank].left:
            self._blame("lost", rank, DIED)

    def tick(self, seconds: float) -> None:
        """Let time pass, and send the server's own heartbeat."""
        if self.failure:
            return
        present = {rank: member for rank, member in self.members.items() if not member.left}
        for member in present.values():
            member.silence += seconds
        if any(member.silence > self._limits.heartbeat_timeout for member in present.values()):
            # The ranks of one host fall silent together, but a beat apart.
            silent = [rank for rank, member in present.items() if member.silence > self._limits.heartbeat_timeout / 2]
            also = f" Also silent: {self._name(sorted(silent)[1:])}." if len(silent) > 1 else ""
            self._blame("lost", min(silent), silence_message(self._limits) + also)
            return
        if any(member.report.get("no_timeout") for member in present.values()) and not self._absent():
            self._moved()
        self._stalled += seconds
        if self._stalled > (self._limits.arrival if self._absent() else self._limits.timeout):
            self._declare_stuck()
        elif self._stalled > self._next_notice:
            self._next_notice *= 2
            self._broadcast({"type": "beat", "notice": self._notice()})
        else:
            self._broadcast({"type": "beat"})

    def fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            self._broadcast({"type": "failed", "failure": asdict(failure)})

    def _moved(self) -> None:
        self._stalled = 0.0
        self._next_notice = min(10.0 if len(self.members) < self._world_size else 120.0, self._limits.timeout / 3)

    def _arrive(self, rank: int, name: str, value: Any, to: Delivery) -> None:
        if self._arrived and name != self._barrier:
            others = self._name(self._arrived)
            self._blame(
                "stuck", rank, f"it entered barrier '{name}' while {others} waited at '{self._barrier}'. {SAME_PATH}"
            )
            return
        self._barrier = name
        self._arrived[rank] = value
        if len(self._arrived) == self._world_size:
            values, self._arrived = [self._arrived[rank] for rank in range(self._world_size)], {}
            self._moved()
            self._release(values, to)

    def _release(self, values: list[Any], to: Delivery) -> None:
        if to == "all":
            self._broadcast(_release_with(values))
        elif to == "rank 0":
            self._send(_release_with(values), [0])
            self._send(_release_with([]), range(1, self._world_size))
        else:
            for rank, value in enumerate(values[0]):
                self._send(_release_with([value]), [rank])

    def _broadcast(self, message: Message) -> None:
        self._send(message, None)

    def _note_position(self, rank: int, passed: int) -> None:
        self._positions[rank] = passed
        if len(self._positions) == self._world_size:
            # The first safe point that no rank has passed yet.
            decision = {"type": "resume", "at": max(self._positions.values()) + 1, "signal": self._pause}
            self._positions, self._pause = {}, None
            self._broadcast(decision)

    def _absent(self) -> list[int]:
        if len(self.members) == self._world_size:
            return []
        return [rank for rank in range(self._world_size) if rank not in self.members]

    def _name_absent(self) -> str:
        nodes = sorted({rank // self._local_size for rank in self._absent()})
        return f"{_plural('rank', self._absent())} ({_plural('node', nodes)})"

    def _notice(self) -> str:
        if self._absent():
            return f"Waiting for {self._name_absent()} to start; {self._stalled:.0f} s of {self._limits.arrival:.0f} s."
        return f"No progress for {self._stalled:.0f} s of {self._limits.timeout:.0f} s. {self._whereabouts()}"

    def _declare_stuck(self) -> None:
        limit = f"{self._limits.timeout:.0f} s (distributed.timeout)"
        if absent := self._absent():
            message = f"{never_came(self._limits)} Missing: {self._name_absent()}. Check that it can reach rank 0."
            self.fail(Failure("lost", absent[0], f"node {absent[0] // self._local_size}", None, message))
            return
        busy = [rank for rank in sorted(self.members) if not self._waits(rank)]
        # If every rank waits, the one at a barrier has left the path of those in a collective.
        culprit = (busy or sorted(self._arrived) or [0])[0]
        advice = "Each rank's Python stack is in its log. If this is only slow, raise the limit."
        self._blame("stuck", culprit, f"it is stuck: no progress in {limit}. {self._whereabouts()} {advice}")

    def _waits(self, rank: int) -> bool:
        return rank in self._arrived or bool(self.members[rank].report.get("waiting"))

    def _whereabouts(self) -> str:
        groups: dict[str, list[int]] = {}
        for rank in sorted(self.members):
            place = self.members[rank].report.get("place", "start-up")
            if rank in self._arrived:
                groups.setdefault(f"Waiting at barrier '{self._barrier}'", []).append(rank)
            else:
                groups.setdefault(f"Waiting in {place}" if self._waits(rank) else f"Missing, in {place}", []).append(
                    rank
                )
        return " ".join(f"{place}: {self._name(ranks)}." for place, ranks in list(groups.items())[:6])

    def _name(self, ranks: Iterable[int]) -> str:
        ordered = sorted(ranks)
        hosts = dict.fromkeys(self.members[rank].host for rank in ordered)
        return f"{_plural('rank', ordered)} on {abridge(hosts, 4)}"

    def _blame(self, kind: FailureKind, rank: int, message: str) -> None:
        self.fail(Failure(kind, rank, self.members[rank].host, self._update(), message))


DIED = "its process ended without a word. It was killed, crashed, or ran out of memory."
SAME_PATH = "Every rank must take the same path through barriers and sharded modules."


def _release_with(values: list[Any]) -> Message:
    """Group equal values by their text, since 1, 1.0 and True compare as equal."""
    runs = (list(equal) for _, equal in itertools.groupby(values, repr))
    return {"type": "release", "runs": [[run[0], len(run)] for run in runs]}


def silence_message(limits: Limits) -> str:
    limit = f"{limits.heartbeat_timeout:.0f} s (distributed.heartbeat_timeout)"
    return f"no heartbeat for {limit}. It is frozen, its host is down, or the link to it is cut."


def is_silence(message: str) -> bool:
    return message.startswith("no heartbeat")


def never_came(limits: Limits) -> str:
    setting = " (distributed.timeout)" if limits.arrival == limits.timeout else ""
    return f"it never came in {limits.arrival:.0f} s{setting}."


def _plural(word: str, items: list[int]) -> str:
    return f"{word}s {abridge(items, 8)}" if len(items) > 1 else f"{word} {abridge(items)}"
