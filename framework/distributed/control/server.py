"""The server's end of the connections: one JSON object a line, each way."""

import asyncio
import json
import resource
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from framework.distributed.control.handshake import is_from_this_job
from framework.distributed.control.state import JobState, Limits, Message
from framework.distributed.topology import Topology
from framework.errors import ConfigError, Failure

MAX_LINE = 1 << 26
_HANDSHAKE_SECONDS = 10
_MOST_STRANGERS = 64  # Beyond one for each rank, so that they cannot use up the open files.


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


async def messages(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    """Until the connection ends, however it does."""
    with suppress(OSError, ValueError):
        while line := await reader.readline():
            yield json.loads(line)


async def ticks(period: float) -> AsyncIterator[float]:
    """The time that passes, leaving out any for which the whole job was suspended."""
    clock = asyncio.get_running_loop().time
    while True:
        before = clock()
        await asyncio.sleep(period)
        yield min(clock() - before, 2 * period)


class CoordinatorServer:
    def __init__(
        self, topology: Topology, limits: Limits, token: str, own_hello: Message, update: Callable[[], int | None]
    ) -> None:
        self._limits, self._token, self._own_hello, self._world_size = limits, token, own_hello, topology.world_size
        self._unproven: list[asyncio.StreamWriter] = []
        self._job = JobState(topology.world_size, topology.local_size, limits, self._send, update)
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._processes: dict[int, str] = {}

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._attend, sock=listener, limit=MAX_LINE, backlog=socket.SOMAXCONN)
        try:
            async for seconds in ticks(self._limits.beat):
                self._job.tick(seconds)
        finally:
            server.close()

    async def outlast_members(self) -> None:
        """The server leaves last, so that its last message is read before the connection is reset."""
        for _ in range(100):
            if not self._writers:
                return
            await asyncio.sleep(0.02)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        try:
            if not await self._is_ours(reader, writer):
                return
            async for message in messages(reader):
                if rank is not None:
                    self._job.receive(rank, message)
                elif (rank := self._admit(message, writer)) is None:
                    break
        except asyncio.CancelledError:
            return  # The server is closing. asyncio would log a handler that ends cancelled.
        finally:
            writer.close()
        if rank is not None:
            del self._writers[rank]
            self._job.disconnected(rank)

    async def _is_ours(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Anything else is a port scan, or a rank that read an old address. A job that is complete takes nobody."""
        if len(self._processes) == self._world_size:
            return False
        self._unproven.append(writer)
        if len(self._unproven) > self._world_size + _MOST_STRANGERS:
            self._unproven.pop(0).close()  # The oldest. If it is a rank, that tries again.
        try:
            return await asyncio.wait_for(is_from_this_job(reader, writer, self._token), _HANDSHAKE_SECONDS)
        except (OSError, EOFError):
            return False
        finally:
            with suppress(ValueError):
                self._unproven.remove(writer)

    def _admit(self, hello: Message, writer: asyncio.StreamWriter) -> int | None:
        ours, rank = self._own_hello, hello["rank"]
        if rank in self._processes and (not hello["ranks_by_hand"] or self._processes[rank] == hello["process"]):
            return None  # It has gone on to its next run, whose server is not up yet.
        if problem := self._mismatch(hello):
            self._job.fail(Failure("config", rank, hello["host"], None, problem, exit_code=2))
        writer.write(encode({"type": "welcome", "host": ours["host"]}))
        if self._job.failure:
            writer.write(encode({"type": "failed", "failure": vars(self._job.failure)}))
            return None
        self._processes[rank], self._writers[rank] = hello["process"], writer
        self._job.join(rank, hello["host"])
        return int(rank)

    def _mismatch(self, hello: Message) -> str | None:
        ours, who = self._own_hello, f"rank {hello['rank']} on {hello['host']}"
        if hello["rank"] in self._processes:
            return f"{who} is the second process with that rank. Give each node its own launcher.node_rank."
        for key in {**ours["shared"], **hello["shared"]}:
            theirs, mine = hello["shared"].get(key), ours["shared"].get(key)
            if theirs != mine:
                return (
                    f"{key} is {theirs!r} for {who}, but {mine!r} for rank 0. Start every node with the same settings."
                )
        return None

    def _send(self, message: Message, ranks: Iterable[int] | None) -> None:
        line = encode(message)
        for writer in self._writers.values() if ranks is None else map(self._writers.get, ranks):
            if writer and not writer.is_closing():
                writer.write(line)


@contextmanager
def room_for_connections(ranks: int) -> Iterator[None]:
    """A process may often open only 1,024 files, unless it asks for more. The store and gloo need one a rank too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * ranks + 512
    if soft == resource.RLIM_INFINITY or soft >= needed:
        yield
        return
    if hard != resource.RLIM_INFINITY and hard < ranks + 64:
        raise ConfigError(f"{ranks:,} workers need more open files than the limit of {hard:,}. Raise it: ulimit -n.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
