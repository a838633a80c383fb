"""Which nodes make up an elastic job now. They meet on the shared disk, so that no node hosts the meeting.

Each node keeps a file fresh. A round is a folder, which only one node can put in place, so nobody holds a lock.
"""

import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from framework.distributed.control.address import RendezvousAddress
from framework.launchers.membership.restarts import Round
from framework.launchers.nodes import Node
from framework.utils.console import log
from framework.utils.files import read_json, write_json

_BEAT = 0.2  # Seconds, as are the next.
_SILENCE = 3.0  # After which the next round no longer waits for a member.
_SHORT_SILENCE = 1.0  # The same for one whose rank was lost. A waiting node must be as fresh.
_LAST_CALL = 2.0  # For a new job that is not full: since its latest node came.
_FORGOTTEN = 600.0
_ARRIVAL = 10.0  # Workers have done their imports before their node joins a round.


class Sighting(NamedTuple):
    age: float  # By the file server's clock.
    left: int | None  # The round that it has left, or 0 for none. None while it is in one.
    lost: str | None  # The node whose rank was lost in that round.


def choose_members(
    number: int, members: list[str], nodes: dict[str, Sighting], bounds: tuple[int, int], is_last_call: bool
) -> list[str] | None:
    """Return the members of the round after `number`, which had `members`, or None while it has to wait."""
    ready = waiting_nodes(number, members, nodes)
    lost = {nodes[name].lost for name in ready if nodes[name].left == number}
    for name in set(members) & nodes.keys() - set(ready):
        if nodes[name].age < (_SHORT_SILENCE if name in lost else _SILENCE):
            return None
    goes_on = not set(ready).isdisjoint(members)
    if len(ready) < bounds[0] or not (goes_on or is_last_call or len(ready) >= bounds[1]):
        return None
    return sorted(sorted(ready, key=lambda name: name not in members)[: bounds[1]])


def waiting_nodes(number: int, members: list[str], nodes: dict[str, Sighting]) -> list[str]:
    """A member that has not yet seen its round is not among them."""
    inside = set(members)
    return sorted(
        name
        for name, node in nodes.items()
        if node.left is not None and node.age < _SHORT_SILENCE and (name not in inside or node.left == number)
    )


class Rendezvous:
    def __init__(self, folder: Path, min_nodes: int, max_nodes: int, workers: int) -> None:
        self._live, self._bounds, self._workers = folder, (min_nodes, max_nodes), workers
        self._nodes, self._rounds = folder / "elastic-nodes", folder / "elastic-rounds"
        self._name = f"{socket.gethostname()} {os.getpid():08} {uuid.uuid4().hex[:8]}"  # Ranks follow its order.
        self._number, self._members = 0, list[str]()
        self._rounds.mkdir(parents=True, exist_ok=True)
        self._announce(None, None)
        self._closed = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="lockstep-rendezvous", daemon=True)
        self._beating.start()

    def next_round(self, keep_waiting: Callable[[], bool], lost_rank: int | None) -> Round | None:
        lost = self._members[lost_rank // self._workers] if lost_rank is not None and self._members else None
        self._announce(self._number, lost)
        seen, changed_at = list[str](), time.monotonic()
        while keep_waiting():
            number, latest = self._latest()
            if self._name in (members := latest.get("members", [])) and number != self._number:
                self._number, self._members = number, members
                self._announce(None, None)
                return self._round(latest["name"])
            nodes = self._sightings(lambda _: True)
            if (ready := waiting_nodes(number, members, nodes)) != seen:
                seen, changed_at = ready, time.monotonic()
            is_last_call = time.monotonic() - changed_at > _LAST_CALL
            if chosen := choose_members(number, members, nodes, self._bounds, is_last_call):
                self._propose(number + 1, chosen, nodes)
            else:
                time.sleep(0.03 + 0.004 * len(nodes))
        return None

    def has_changed(self) -> bool:
        """Whether a node waits that the job has room for. The first node looks for all."""
        if len(self._members) == self._bounds[1] or self._members[0] != self._name:
            return False
        try:
            return bool(waiting_nodes(self._number, [], self._sightings(lambda name: name not in self._members)))
        except OSError:  # A hiccup of the disk must not end the workers.
            return False

    def close(self) -> None:
        self._closed.set()
        self._beating.join()
        with suppress(OSError):
            (self._nodes / self._name).unlink()

    def remove(self) -> None:
        """Remove the files after `close`, once the run has finished and no node is on its way. The last one does it."""
        with suppress(OSError):
            for name, node in self._sightings(lambda _: True).items():
                if name == self._name or node.age > _SILENCE:
                    (self._nodes / name).unlink(missing_ok=True)
            self._nodes.rmdir()
            shutil.rmtree(self._rounds)

    def _announce(self, left: int | None, lost: str | None) -> None:
        self._announced = left, lost
        write_json(self._nodes / self._name, {"left": left, "lost": lost})

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT):
            with suppress(OSError):
                os.utime(self._nodes / self._name)

    def _sightings(self, is_wanted: Callable[[str], bool]) -> dict[str, Sighting]:
        if not (own := self._nodes / self._name).exists():  # It was suspended for so long that it was forgotten.
            self._announce(*self._announced)
        os.utime(own)
        now, found = _read(own)[0], {}
        for name in (name for name in os.listdir(self._nodes) if not name.startswith(".") and is_wanted(name)):
            with suppress(OSError):  # It has left.
                touched, content = _read(self._nodes / name)
                found[name] = Sighting(now - touched, content["left"], content["lost"])
        return found

    def _latest(self) -> tuple[int, dict[str, Any]]:
        number = max((int(name) for name in os.listdir(self._rounds) if name.isdecimal()), default=0)
        return number, read_json(self._rounds / str(number) / "round.json")

    def _propose(self, number: int, members: list[str], nodes: dict[str, Sighting]) -> None:
        """A folder cannot be renamed onto one that holds a file, so the first proposal stands."""
        draft = self._rounds / f".{self._name}"
        write_json(draft / "round.json", {"name": uuid.uuid4().hex, "members": members})
        try:
            draft.rename(self._rounds / str(number))
        except OSError:
            shutil.rmtree(draft)
            if (self._rounds / str(number)).exists():
                return
            raise
        shutil.rmtree(self._rounds / str(number - 10), ignore_errors=True)
        for name in (name for name, node in nodes.items() if node.age > _FORGOTTEN):
            (self._nodes / name).unlink(missing_ok=True)

    def _round(self, name: str) -> Round:
        node, nodes = self._members.index(self._name), len(self._members)
        log.info(f"This is node {node} of {nodes}.")
        address_file = str(self._live / f"elastic-{name}.json")
        address = RendezvousAddress(None, address_file, nodes == 1, job="elastic", arrival_timeout=_ARRIVAL)
        return Round(Node(node, nodes, self._workers, restarted=True).topologies(), address)


def _read(path: Path) -> tuple[float, dict[str, Any]]:
    """Opening a file makes a network file system ask its server for the time, and not its cache."""
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime, json.load(file)
