"""How ranks find rank 0: at a fixed address, or at one that it publishes in a file."""

import json
import re
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.errors import ConfigError
from framework.utils.files import refresh, replacing
from framework.utils.network import is_loopback, own_addresses

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    hosts: list[str]
    port: int
    token: str = ""  # Tells this job's rank 0 from whoever listens at an address left by an earlier one.


@dataclass(frozen=True)
class RendezvousAddress:
    address: tuple[str, int] | None = None
    file: str | None = None
    one_machine: bool = False
    job: str | None = None  # Shared by the attempts of one elastic job.
    arrival_timeout: float | None = None  # In place of distributed.timeout, where all ranks are known to be ready.
    shared_folder: str | None = None  # Where nodes that meet at a loopback `address` show that they share a machine.

    @property
    def is_private(self) -> bool:
        """Whether all ranks are on this machine."""
        return self.one_machine or bool(self.address and is_loopback(self.address[0]))

    def listen(self, port: int = 0) -> socket.socket:
        """A listening socket, open to the network only if other machines must reach it."""
        if self.is_private:
            return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)

    def host(self) -> tuple[socket.socket, Endpoint]:
        """On rank 0: start listening, and say where."""
        if self.address:
            try:
                return self.listen(self.address[1]), Endpoint([LOOPBACK], self.address[1])
            except OSError as error:
                message = f"launcher.master_port: cannot listen on {self.address[1]}: {error.strerror}. Choose another."
                raise ConfigError(message) from None
        listener = self.listen()
        port, token = listener.getsockname()[1], secrets.token_hex(16)
        hosts = [LOOPBACK] if self.one_machine else [socket.gethostname(), *own_addresses()]
        with replacing(Path(str(self.file))) as partial:
            partial.touch(mode=0o600)
            partial.write_text(json.dumps({"hosts": hosts, "port": port, "token": token}))
        return listener, Endpoint([LOOPBACK], port, token)

    def find(self) -> Endpoint | None:
        """On other ranks: where to try now."""
        if self.address:
            return Endpoint([LOOPBACK if self.is_private else self.address[0]], self.address[1])
        path = Path(str(self.file))
        refresh(path.parent)
        try:
            return Endpoint(**json.loads(path.read_bytes()))
        except OSError:
            return None

    def withdraw(self) -> None:
        if self.file:
            with suppress(OSError):
                Path(self.file).unlink()

    def __str__(self) -> str:
        return f"{self.address[0]}:{self.address[1]}" if self.address else f"the address that it writes to {self.file}"


def fixed_address(address: tuple[str, int], one_machine: bool, live: Path) -> RendezvousAddress:
    is_doubtful = is_loopback(address[0]) and not one_machine
    folder = str(live / f"hosts-{address[1]}") if is_doubtful else None
    return RendezvousAddress(address, one_machine=one_machine, shared_folder=folder)


def address_file(folder: Path, job: str) -> str:
    return str(folder / (re.sub(r"[^\w.-]", "_", job) + ".json"))
