"""A rank's connection to the server, kept by a thread so that it lives while the rank computes.

The connection is a plain socket, because the kernel then reports a killed rank at once.
"""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from framework.distributed.control.address import INTERFACE_VARIABLE, Endpoint, RendezvousAddress
from framework.distributed.control.handshake import is_greeted, leads_this_job
from framework.distributed.control.hosts import HostCheck
from framework.distributed.control.server import MAX_LINE, CoordinatorServer, encode, messages, ticks
from framework.distributed.control.state import DIED, JobState, Limits, Message, never_came, silence_message
from framework.distributed.control.watchdog import Watchdog
from framework.distributed.topology import Topology
from framework.errors import ConfigError, Failure
from framework.utils.console import EVERY_RANK, log
from framework.utils.network import addresses_of

TOKEN_SECONDS = 20  # How late a network file system may show the file that rank 0 wrote as it began to listen.


class Listener(Protocol):
    failure: Failure | None
    update: int | None

    def receive(self, message: Message) -> None: ...
    def report(self) -> Message: ...
    def accept_failure(self, failure: Failure) -> None: ...


class LocalClient:
    """The client of a lone worker. The server is a function call away, and nothing listens on any port."""

    addresses = ("127.0.0.1", "127.0.0.1")

    def __init__(self, listener: Listener, limits: Limits) -> None:
        def send(message: Message, ranks: Iterable[int] | None) -> None:
            if ranks is None or 0 in ranks:
                listener.receive(message)

        self._job = JobState(1, 1, limits, send, lambda: listener.update)
        self._job.join(0, socket.gethostname())

    def send(self, message: Message) -> None:
        self._job.receive(0, message)

    def close(self) -> None:
        pass


class SocketClient:
    def __init__(
        self,
        listener: Listener,
        limits: Limits,
        topology: Topology,
        rendezvous: RendezvousAddress,
        shared: dict[str, Any],
    ) -> None:
        """`shared` holds what must be equal on every rank; the server fails the job if it is not."""
        self._listener, self._limits, self._topology, self._rendezvous = listener, limits, topology, rendezvous
        host = socket.gethostname()
        self._hello: Message = {"rank": topology.rank, "host": host, "process": f"{host}/{os.getpid()}"}
        self._hello["ranks_by_hand"] = rendezvous.address is not None  # Only then can two processes have one rank.
        self._hello["shared"] = {"the number of workers": topology.world_size, **shared}
        self.addresses = ("", "")  # This end's and the server's.
        self._server_host: str | None = None
        self._silence = 0.0
        self._is_refused = False  # Whether the last try reached a rank 0 whose token this rank lacks.
        self._hosting = rendezvous.host() if topology.rank == 0 else None
        folder = rendezvous.shared_folder
        self._hosts = HostCheck(Path(folder), topology.rank == 0) if folder else None
        self._watchdog = Watchdog(f"rank {topology.rank} on {host}", limits.heartbeat_timeout)
        self._loop = asyncio.new_event_loop()
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-client", daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, message)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, None)
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._watchdog.dismiss()
        if self._hosts:
            self._hosts.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._main())

    async def _main(self) -> None:
        server = None
        tasks = [self._beat(), self._converse()]
        if self._hosting:
            token = str(self._hosting[1].token)
            server = CoordinatorServer(self._topology, self._limits, token, self._hello, lambda: self._listener.update)
            tasks.append(server.serve(self._hosting[0]))
        running = [asyncio.create_task(self._guarded(task)) for task in tasks]
        await self._closing.wait()
        if self._server_host:
            await asyncio.wait([running[1]], timeout=1)  # Our last messages are still on their way.
        if server:
            self._rendezvous.withdraw()
            await server.outlast_members()

    async def _guarded(self, task: Any) -> None:
        try:
            await task
        except Exception as error:  # A client that ended unnoticed would leave the rank waiting for good.
            self._listener.accept_failure(Failure.of(error, self._topology.rank, None))

    async def _converse(self) -> None:
        incoming, writer = await self._connect()
        sending = asyncio.create_task(self._send_all(writer))
        try:
            async for message in incoming:
                self._silence = 0.0
                self._listener.receive(message)
                if message["type"] == "failed":
                    return
            if not self._closing.is_set():
                self._blame_server(DIED)
        finally:
            sending.cancel()
            writer.close()

    async def _send_all(self, writer: asyncio.StreamWriter) -> None:
        while (message := await self._outbox.get()) and not writer.is_closing():
            writer.write(encode(message))
        with suppress(OSError):
            writer.write_eof()

    async def _connect(self) -> tuple[AsyncIterator[Message], asyncio.StreamWriter]:
        refused_since = None
        while True:
            self._is_refused = False
            endpoint = self._hosting[1] if self._hosting else self._rendezvous.find()
            if endpoint:
                for address in await asyncio.to_thread(addresses_of, endpoint.hosts):
                    if connection := await self._knock(address, endpoint):
                        return connection
            # At a published address, another job may have taken the port of a dead one.
            refused_since = (refused_since or time.monotonic()) if self._is_refused else None
            if self._rendezvous.address and refused_since and time.monotonic() - refused_since > TOKEN_SECONDS:
                raise self._rendezvous.lacking_token()
            await asyncio.sleep(0.1)

    async def _knock(self, host: str, endpoint: Endpoint) -> tuple[AsyncIterator[Message], Any] | None:
        try:
            reader, writer = await asyncio.wait_for(asyncio.open_connection(host, endpoint.port, limit=MAX_LINE), 5)
        except OSError:
            return None
        with suppress(OSError, EOFError):
            async with asyncio.timeout(self._limits.heartbeat_timeout):
                if await self._is_let_in(reader, writer, endpoint.token):
                    writer.write(encode(self._hello))
                    if welcome := await anext(incoming := messages(reader), None):
                        self.addresses = (writer.get_extra_info("sockname")[0], writer.get_extra_info("peername")[0])
                        self._server_host, self._silence = welcome["host"], 0.0
                        return incoming, writer
        writer.close()
        return None

    async def _is_let_in(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str | None) -> bool:
        if not await is_greeted(reader):
            return False
        with suppress(EOFError):
            if token and await leads_this_job(reader, writer, token):
                return True
        self._is_refused = True
        return False

    async def _beat(self) -> None:
        next_notice = min(10.0, self._limits.timeout / 3)
        async for seconds in ticks(self._limits.beat):
            self._watchdog.feed()
            self._silence += seconds
            self._check_launcher()
            if self._listener.failure:
                continue
            self._check_hosts()
            if self._server_host:
                self._outbox.put_nowait(self._listener.report())
                if self._silence > self._limits.heartbeat_timeout:
                    self._blame_server(silence_message(self._limits))
            elif self._silence > self._limits.arrival:
                self._blame_server(
                    f"{never_came(self._limits)} Check that it was started, and listens at {self._rendezvous}. "
                    f"If it has several networks, name the right one in {INTERFACE_VARIABLE}."
                )
            elif self._silence > next_notice:
                next_notice *= 2
                if self._topology.local_rank == 0:
                    log.warning(f"Waiting for rank 0 (node 0) to start, at {self._rendezvous}.", extra=EVERY_RANK)

    def _check_launcher(self) -> None:
        if self._topology.launcher_pid in (None, os.getppid()):
            return
        # Also after another rank has noticed first: what this worker started may have been paused with it.
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGCONT)
        if not self._listener.failure:
            update = self._listener.update
            self._fail(Failure("lost", self._topology.rank, socket.gethostname(), update, "its launcher was killed."))

    def _check_hosts(self) -> None:
        waits = self._listener.update is None if self._hosting else not self._server_host
        if self._hosts and waits and (other := self._hosts.other_host()):
            error = ConfigError(
                f"Rank 0's address is {self._rendezvous}, a loopback address, and the job runs on both "
                f"{socket.gethostname()} and {other}.\nSet launcher.master_addr to a name of rank 0's machine."
            )
            self._fail(Failure.of(error, self._topology.rank, None))

    def _fail(self, failure: Failure) -> None:
        self._outbox.put_nowait({"type": "fail", "failure": vars(failure)})
        self._listener.accept_failure(failure)

    def _blame_server(self, message: str) -> None:
        update = self._listener.update
        self._listener.accept_failure(Failure("lost", 0, self._server_host or "node 0", update, message))
