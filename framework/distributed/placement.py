"""A rank's share of its machine: node number, cores and network interface."""

import os
import socket
from collections import Counter
from dataclasses import asdict, dataclass
from ipaddress import ip_address
from typing import Any

from framework.distributed.control.address import LOOPBACK
from framework.distributed.control.coordinator import Coordinator
from framework.utils import cgroups


@dataclass(frozen=True)
class Placement:
    node: int
    nodes: int
    leads_node: bool
    cores: int
    address: str  # This machine's address on the network that joins the ranks.
    rank_zero_address: str


def find_placement(coordinator: Coordinator) -> Placement:
    """Find this rank's place. This is the job's first barrier, so it returns once every rank has started."""
    own: dict[str, Any] = {
        "host": socket.gethostname(),
        "node": coordinator.topology.node,
        "cpus": usable_cpus(),
        "quota": cpu_quota(),
    }
    coordinator.barrier("start")  # Only then is the connection, and so its addresses, known.
    own |= {"addresses": coordinator.client.addresses}
    return Placement(**coordinator.deal("placement", own, lambda ranks: [asdict(item) for item in place(ranks)]))


def place(ranks: list[dict[str, Any]]) -> list[Placement]:
    labels = [entry["host"] if entry["node"] is None else entry["node"] for entry in ranks]
    nodes = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    leaders = {label: rank for rank, label in reversed(list(enumerate(labels)))}
    neighbours = Counter(entry["host"] for entry in ranks)
    claims = Counter((entry["host"], cpu) for entry in ranks for cpu in entry["cpus"])
    # Ranks on rank 0's machine may have reached it over loopback. They use the address that the others reached.
    reached = (entry["addresses"][1] for entry in ranks)
    outward = next((address for address in reached if not ip_address(address).is_loopback), LOOPBACK)
    placements = []
    for rank, (own, label) in enumerate(zip(ranks, labels, strict=True)):
        cores = sum(1 / claims[own["host"], cpu] for cpu in own["cpus"])
        if own["quota"]:
            cores = min(cores, own["quota"] / neighbours[own["host"]])
        address, rank_zero_address = own["addresses"]
        address = outward if ip_address(address).is_loopback else address
        share = max(1, int(cores + 1e-6))
        placements.append(
            Placement(nodes[label], len(nodes), leaders[label] == rank, share, address, rank_zero_address)
        )
    return placements


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cpu_quota() -> float | None:
    """The cores of this machine that the job may use. Not every cluster binds a job to the cores that it was given."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min([*cgroups.cpu_quotas(), *([int(given)] if given.isdecimal() else [])], default=None)
