"""gloo cannot be aborted. But its collectives raise once their connections are shut down, as when a peer dies."""

import os
import socket
from contextlib import suppress
from typing import Any

import psutil


class NewConnections:
    """The TCP connections that this process makes until `stop_recording`."""

    def __init__(self) -> None:
        self._before = _connections().keys()
        self._recorded: set[Any] | None = None

    def stop_recording(self) -> None:
        self._recorded = _connections().keys() - self._before

    def shut_down(self) -> None:
        """Shut the connections down, from any thread. They are known by address, since descriptors get used again."""
        for ends, descriptor in _connections().items():
            if ends not in self._before and (self._recorded is None or ends in self._recorded):
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    connection.shutdown(socket.SHUT_RDWR)


def _connections() -> dict[Any, int]:
    try:
        return {(own.laddr, own.raddr): own.fd for own in psutil.Process().net_connections("tcp") if own.raddr}
    except (psutil.Error, OSError):
        return {}
