"""How ranks find rank 0: at a fixed address, or at one that it publishes in a file. That file holds the job's token."""

import json
import os
import re
import secrets
import socket
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from framework.errors import ConfigError, suggest
from framework.utils.files import refresh, replacing
from framework.utils.network import addresses_of, default_interface, is_loopback, own_addresses

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "LOCKSTEP_JOB_TOKEN"  # In place of the file, for ranks that share no disk.
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Endpoint:
    hosts: list[str]
    port: int
    token: str | None  # None while a rank at a fixed address cannot read it.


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

    def host(self) -> tuple[socket.socket, Endpoint]:
        """Start listening on one interface, and say where. Rank 0 calls this."""
        given, address = self._given_token(), self._own_address()
        try:
            listener = listen(address, self.address[1] if self.address else 0)
        except OSError as error:
            if not self.address:
                raise
            message = f"launcher.master_port: cannot listen on {self.address[1]}: {error.strerror}. Choose another."
            raise ConfigError(message) from None
        endpoint = Endpoint([address], listener.getsockname()[1], given or secrets.token_hex(16))
        if not given:
            with ExitStack() as on_failure:
                on_failure.callback(listener.close)
                with replacing(Path(str(self.file))) as partial:
                    partial.touch(mode=0o600)
                    partial.write_text(json.dumps(asdict(endpoint)))
                on_failure.pop_all()
        return listener, endpoint

    def find(self) -> Endpoint | None:
        """Return the endpoint that a rank other than 0 should try now."""
        published = self._published()
        if not self.address:
            return published
        host, port = LOOPBACK if self.is_private else self.address[0], self.address[1]
        if (given := self._given_token()) or not published:
            return Endpoint([host], port, given)
        return Endpoint([host, *published.hosts], port, published.token)

    def lacking_token(self) -> ConfigError:
        """Explain why a rank that has reached a rank 0 is not let in."""
        if self._given_token():
            return ConfigError(f"Rank 0, at {self}, has another token. Set {TOKEN_VARIABLE} alike on every node.")
        return ConfigError(
            f"Rank 0 listens at {self}, but {socket.gethostname()} cannot see its token, in {self.file}.\n"
            "Start every node with the same settings, and with env.save_dir on a disk that all share. "
            f"If they share none, set {TOKEN_VARIABLE} to one random text on every node."
        )

    def _published(self) -> Endpoint | None:
        path = Path(str(self.file))
        for folder in reversed(path.parents[:3]):  # The run folder itself may be new.
            refresh(folder)
        try:
            return Endpoint(**json.loads(path.read_bytes()))
        except OSError:
            return None

    def _given_token(self) -> str | None:
        token = os.environ.get(TOKEN_VARIABLE) if self.address else None
        if token and len(token) < _SHORTEST_TOKEN:
            raise ConfigError(f"{TOKEN_VARIABLE} is too easy to guess. Give it {_SHORTEST_TOKEN} characters or more.")
        return token or None

    def _own_address(self) -> str:
        """The one that the others were told. Else what gloo would take, unless that is loopback, as on Debian."""
        if self.is_private:
            return LOOPBACK
        own, interface = own_addresses(), os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
        if self.address and (told := [address for address in addresses_of([self.address[0]]) if address in own]):
            return told[0]
        if interface:
            if interface not in psutil.net_if_addrs():
                raise ConfigError(f"{INTERFACE_VARIABLE} is '{interface}'. {suggest(interface, psutil.net_if_addrs())}")
            return [*own_addresses(interface), LOOPBACK][0]
        named = addresses_of([socket.gethostname()])
        return [*filter(named.__contains__, own), *own_addresses(default_interface()), *own, LOOPBACK][0]

    def withdraw(self) -> None:
        if self.file:
            with suppress(OSError):
                Path(self.file).unlink()

    def __str__(self) -> str:
        return f"{self.address[0]}:{self.address[1]}" if self.address else f"the address that it writes to {self.file}"


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def fixed_address(address: tuple[str, int], one_machine: bool, live: Path) -> RendezvousAddress:
    is_doubtful = is_loopback(address[0]) and not one_machine
    folder = str(live / f"hosts-{address[1]}") if is_doubtful else None
    return RendezvousAddress(address, address_file(live, f"port-{address[1]}"), one_machine, shared_folder=folder)


def address_file(folder: Path, job: str) -> str:
    return str(folder / (re.sub(r"[^\w.-]", "_", job) + ".json"))
