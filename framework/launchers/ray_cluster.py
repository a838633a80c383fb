"""Reaching a Ray cluster, or making one."""

import itertools
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from framework.distributed.placement import usable_cpus
from framework.distributed.signals import handling_stop_signals
from framework.errors import ConfigError, Interrupted, LockstepError
from framework.utils.console import log
from framework.utils.imports import optional


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Any]:
    """Yield `ray`. A cluster that is made here has at least `cpus`, and ends with the block."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray, address = optional("ray"), address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.enter_context(handling_stop_signals(_stop_at_once))
        if not ray.is_initialized():  # A connection that the calling program made stays its own.
            options: dict[str, Any] = {}
            if not address:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True))
                options = {"num_cpus": max(len(usable_cpus()), cpus), "_temp_dir": folder, "include_dashboard": False}
                options["resources"] = {"TPU": 0}  # Or it asks a cloud's metadata service.
            stack.callback(ray.shutdown)
            _connect(ray, address or "local", options)
        yield ray


def _connect(ray: Any, address: str, options: dict[str, Any]) -> None:
    try:
        if place := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):  # Ray would try again for many minutes.
            socket.create_connection((place[1], int(place[2])), timeout=10).close()
        with handling_stop_signals(_stop_at_once):  # On leaving, this puts our handlers back in place of Ray's.
            ray.init(address, log_to_driver=False, logging_level="error", **options)
    except (OSError, ValueError) as error:
        if options:
            raise LockstepError(f"Ray could not start a cluster on this machine: {error}") from None
        advice = "Start one with `ray start --head`, or leave the address out."
        raise ConfigError(f"launcher.address: no Ray cluster answers at {address} ({error}).\n{advice}") from None


def await_room(group: Any, wanted: str, timeout: float) -> None:
    began = time.monotonic()
    for turn in itertools.count():
        if group.wait(1):
            return
        if (waited := time.monotonic() - began) > timeout:
            raise LockstepError(f"the Ray cluster had no room for {wanted} in {timeout:.0f} s (distributed.timeout).")
        if turn % 60 == 5:
            log.warning(f"Waiting for the Ray cluster to have room for {wanted}; {waited:.0f} s of {timeout:.0f} s.")


def _stop_at_once(number: int) -> None:
    raise Interrupted(number)
