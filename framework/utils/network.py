"""Host names and addresses."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def addresses_of(hosts: list[str]) -> list[str]:
    """Link-local ones come last: one holds only with its interface's name, so it cannot be passed on to a peer."""
    found: list[str] = []
    for host in hosts:
        with suppress(OSError, UnicodeError):
            for *_, place in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
                found.append(f"{place[0]}%{place[3]}" if len(place) == 4 and place[3] else str(place[0]))
    return sorted(dict.fromkeys(found), key=lambda address: ip_address(address).is_link_local)


def own_addresses(interface: str | None = None) -> list[str]:
    """Return the addresses that another machine may reach, IPv4 first, of one interface or of all."""
    entries = [entry for name, own in psutil.net_if_addrs().items() if interface in (None, name) for entry in own]
    found = [ip_address(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    usable = [item for item in found if not item.is_loopback and not (item.version == 6 and item.is_link_local)]
    return [str(item) for item in sorted(usable, key=lambda item: item.version)]


def default_interface() -> str | None:
    """Return the interface of the default route, if the system tells it."""
    with suppress(OSError):
        for name, destination, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            if destination == "00000000":
                return name
    return None


def interface_of(address: str) -> str | None:
    """The network interface of this machine that has an address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
