"""Which nodes make up an elastic job now: torchelastic's rendezvous, on the shared disk so that no node hosts it."""

import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    RendezvousTimeout,
)

from framework.distributed.control.address import RendezvousAddress
from framework.launchers.membership.restarts import Round
from framework.launchers.nodes import Node
from framework.utils.console import log
from framework.utils.files import refresh, replacing

# With torchelastic's defaults, survivors wait 49 s for a dead node.
_KEEP_ALIVE_SECONDS, _KEEP_ALIVE_MISSES = 1, 3
_LAST_CALL = timedelta(seconds=2)
_ONE_TRY = timedelta(seconds=20)
_ARRIVAL_SECONDS = 10  # Workers have done their imports before their node joins a round.


class _StateFile(RendezvousBackend):
    """torchelastic's own file backend appends each keep-alive for ever. This one replaces the state."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def name(self) -> str:
        return "lockstep"

    def get_state(self) -> tuple[bytes, bytes] | None:
        refresh(self._path.parent)
        try:
            token, _, state = self._path.read_bytes().partition(b"\n")
        except FileNotFoundError:
            return None
        return state, token

    def set_state(self, state: bytes, token: bytes | None = None) -> tuple[bytes, bytes, bool] | None:
        with FileLock(self._path.with_suffix(".lock")):
            current = self.get_state()
            if current and current[1] != token:
                return *current, False
            token = uuid.uuid4().hex.encode()
            with replacing(self._path) as partial:
                partial.write_bytes(token + b"\n" + state)
            return state, token, True


class Rendezvous:
    """It is never closed: the nodes of an ended job expire like dead ones, and the next job forms in their place."""

    def __init__(self, folder: Path, min_nodes: int, max_nodes: int, workers: int) -> None:
        self._folder, self._max_nodes, self._workers = folder, max_nodes, workers
        self._is_full = False
        folder.mkdir(parents=True, exist_ok=True)
        store = dist.FileStore(str(folder / "elastic.store"))
        store.set_timeout(timedelta(seconds=5))  # The round's first node may die before it has written to it.
        self._handler: DynamicRendezvousHandler | None = DynamicRendezvousHandler.from_backend(
            "lockstep",
            store,
            _StateFile(folder / "elastic.state"),
            min_nodes,
            max_nodes,
            local_addr=socket.gethostname(),
            timeout=RendezvousTimeout(join=_ONE_TRY, last_call=_LAST_CALL),
            keep_alive_interval=_KEEP_ALIVE_SECONDS,
            keep_alive_max_attempt=_KEEP_ALIVE_MISSES,
        )

    def next_round(self, keep_waiting: Callable[[], bool]) -> Round | None:
        assert self._handler
        # Or the first node would also open a TCP store, which we do not use and which spoils restarts.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        while keep_waiting():
            with suppress(RendezvousTimeoutError, RuntimeError):
                joined = self._handler.next_rendezvous()
                if joined.rank == 0:
                    joined.store.set("name", uuid.uuid4().hex)
                return self._round(joined.rank, joined.world_size, joined.store.get("name").decode())
        return None

    def has_changed(self) -> bool:
        assert self._handler
        try:
            return not self._is_full and self._handler.num_nodes_waiting() > 0
        except (RendezvousError, OSError):  # A hiccup of the disk must not end the workers.
            return False

    def close(self) -> None:
        self._handler = None  # Its keep-alive thread ends with it. `shutdown` would end the job for every node.

    def _round(self, node: int, nodes: int, name: str) -> Round:
        log.info(f"This is node {node} of {nodes}.")
        self._is_full = nodes == self._max_nodes
        address_file = str(self._folder / f"elastic-{name}.json")
        address = RendezvousAddress(None, address_file, nodes == 1, job="elastic", arrival_timeout=_ARRIVAL_SECONDS)
        return Round(Node(node, nodes, self._workers, restarted=True).topologies(), address)
