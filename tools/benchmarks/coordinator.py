"""The coordinator with many ranks: a real rank 0, and light clients in a second process, on loopback."""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from framework.distributed.control.address import RendezvousAddress
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.handshake import is_greeted, leads_this_job
from framework.distributed.control.server import MAX_LINE, encode, room_for_connections
from framework.distributed.control.state import Limits
from framework.distributed.placement import find_placement
from framework.distributed.topology import Topology
from framework.errors import Failure, LockstepError
from framework.utils.console import log

SHARED = {f"training.setting_{number}": repr(number) for number in range(100)}  # About the size of a run's settings.
ROUNDS = 10
PLACE = "forward (/shared/work/project/models/transformer.py:123)"


class LightClient:
    """It says what a rank says, without a thread, a watchdog or torch."""

    def __init__(self, rank: int, ranks: int, address: RendezvousAddress, limits: Limits) -> None:
        self._rank, self._ranks, self._address, self._limits = rank, ranks, address, limits
        self._inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self.longest_silence = 0.0

    async def run(self) -> tuple[float, str]:
        """Return when it heard of the first failure, and of which."""
        endpoint, host = self._address.find(), f"node{self._rank // 8}"
        reader, self._writer = await asyncio.open_connection(endpoint.hosts[0], endpoint.port, limit=MAX_LINE)
        assert await is_greeted(reader)
        assert await leads_this_job(reader, self._writer, endpoint.token)
        hello = {"rank": self._rank, "host": host, "ranks_by_hand": False}
        self._send(
            hello | {"process": f"{host}/{self._rank}", "shared": {"the number of workers": self._ranks, **SHARED}}
        )
        with contextlib.ExitStack() as stack:
            for task in (self._beat(), self._talk(host)):
                stack.callback(asyncio.create_task(task).cancel)
            stack.callback(self._writer.close)
            heard = time.monotonic()
            while (message := json.loads(await reader.readline()))["type"] != "failed":
                self.longest_silence, heard = max(self.longest_silence, time.monotonic() - heard), time.monotonic()
                if message["type"] == "release":
                    self._inbox.put_nowait(message)
            return time.monotonic(), message["failure"]["message"]

    async def _talk(self, host: str) -> None:
        own = {"host": host, "node": self._rank // 8, "cpus": list(range(128)), "quota": None}
        await self._arrive("start")
        await self._arrive("placement", own | {"addresses": ["10.0.0.2", "10.0.0.1"]}, "rank 0")
        await self._arrive("placement, answered", None, "each")
        for name, value in [("barrier", None)] * ROUNDS + [("vote", False)] * ROUNDS:
            await self._arrive(name, value)
        await self._arrive("trained")
        if self._rank == self._ranks - 1:
            self._send({"type": "fail", "failure": vars(Failure("error", self._rank, host, 1, repr(time.monotonic())))})

    async def _arrive(self, name: str, value: Any = None, to: str = "all") -> None:
        self._send({"type": "arrive", "name": name, "value": value, "to": to})
        await self._inbox.get()

    async def _beat(self) -> None:
        for moves in itertools.count():
            await asyncio.sleep(self._limits.beat)
            self._send({"type": "beat", "moves": moves, "place": PLACE, "waiting": False, "no_timeout": False})

    def _send(self, message: dict[str, Any]) -> None:
        self._writer.write(encode(message))


def run_clients(ranks: int, address: RendezvousAddress, limits: Limits, pipe: Connection) -> None:
    async def main() -> None:
        clients = [LightClient(rank, ranks, address, limits) for rank in range(1, ranks)]
        heard = await asyncio.gather(*(client.run() for client in clients))
        pipe.send((heard, max(client.longest_silence for client in clients)))

    pipe.recv()
    asyncio.run(main())


def timed(action: Any) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def measure(ranks: int, seconds: float, limits: Limits) -> str:
    with tempfile.TemporaryDirectory() as folder, room_for_connections(ranks):
        address = RendezvousAddress(file=str(Path(folder, "address.json")), one_machine=True)
        pipe, theirs = multiprocessing.Pipe()
        clients = multiprocessing.get_context("fork").Process(target=run_clients, args=(ranks, address, limits, theirs))
        clients.daemon = True
        clients.start()
        with closing(Coordinator(Topology(world_size=ranks, local_size=8), limits, address, SHARED)) as coordinator:
            pipe.send("go")
            start_up = timed(lambda: find_placement(coordinator))
            barriers = [timed(lambda: coordinator.barrier("barrier")) for _ in range(ROUNDS)]
            votes = [timed(lambda: coordinator.gather("vote", False)) for _ in range(ROUNDS)]
            used = time.process_time()
            time.sleep(seconds)
            load, memory = (time.process_time() - used) / seconds, psutil.Process().memory_info().rss / 2**20
            assert coordinator.failure is None, coordinator.failure
            with contextlib.suppress(LockstepError):
                coordinator.barrier("trained")
                coordinator.barrier("never")
            heard, silence = pipe.recv()
        clients.join()
    error = max(moment - float(sent) for moment, sent in heard)  # Any other failure has no number for its text.
    times = [start_up, statistics.median(barriers), max(barriers), statistics.median(votes), error]
    cells = [f"{ranks:,}", *(f"{1000 * own:,.0f}" for own in times), f"{silence:.2f}", f"{load:.1%}", f"{memory:.0f}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[1024])
    parser.add_argument("--seconds", type=float, default=300, help="of heartbeats alone")
    parser.add_argument("--heartbeat-timeout", type=float, default=60)
    options = parser.parse_args()
    log.disabled = True
    print("| Ranks | Start-up, ms | Barrier, ms | Slowest | Vote, ms | Error, ms | Silence, s | Rank 0's core | MB |")
    for ranks in options.ranks:
        print(measure(ranks, options.seconds, Limits(options.heartbeat_timeout, 1800, 1800, ranks)), flush=True)
