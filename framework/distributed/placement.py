"""A rank's share of its machine: node number, cores and network interface."""

import os
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from framework.distributed.control.address import LOOPBACK
from framework.distributed.control.coordinator import Coordinator


@dataclass(frozen=True)
class Placement:
    node: int
    nodes: int
    leads_node: bool
    cores: int
    address: str  # This machine's address on the network that joins the ranks.
    rank_zero_address: str


def find_placement(coordinator: Coordinator) -> Placement:
    """Also the job's first barrier: it returns once every rank has started."""
    own = {
        "host": socket.gethostname(),
        "node": coordinator.topology.node,
        "cpus": usable_cpus(),
        "quota": _cpu_quota(),
    }
    coordinator.barrier("start")  # Only then is the connection, and so its addresses, known.
    return place(coordinator.rank, coordinator.gather("placement", own | {"addresses": coordinator.client.addresses}))


def place(rank: int, ranks: list[dict[str, Any]]) -> Placement:
    own = ranks[rank]
    labels = [entry["host"] if entry["node"] is None else entry["node"] for entry in ranks]
    nodes = list(dict.fromkeys(labels))
    neighbours = [entry for entry in ranks if entry["host"] == own["host"]]
    claims = Counter(cpu for entry in neighbours for cpu in entry["cpus"])
    cores = sum(1 / claims[cpu] for cpu in own["cpus"])
    if own["quota"]:
        cores = min(cores, own["quota"] / len(neighbours))
    # Ranks on rank 0's machine may have reached it over loopback. They use the address that the others reached.
    address, rank_zero_address = own["addresses"]
    if ip_address(address).is_loopback:
        remote = [entry["addresses"][1] for entry in ranks if not ip_address(entry["addresses"][1]).is_loopback]
        address = remote[0] if remote else LOOPBACK
    leads_node = labels.index(labels[rank]) == rank
    return Placement(
        nodes.index(labels[rank]), len(nodes), leads_node, max(1, int(cores + 1e-6)), address, rank_zero_address
    )


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _cpu_quota() -> float | None:
    """A container's limit, which the affinity mask does not show."""
    with suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(allowed) / int(period)
    return None
