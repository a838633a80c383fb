"""Who am I? The only module that reads rank variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from framework.errors import ConfigError

# Step ids above this are SLURM's own: the interactive, batch and extern steps.
_LAST_ORDINARY_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Topology:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int | None = 0  # None where the launcher does not say; host names then decide.
    source: Literal["none", "lockstep", "torchrun", "horovod", "mpi", "slurm"] = "none"
    address: tuple[str, int] | None = None  # Where rank 0 is to listen, if that is fixed.
    job: str | None = None  # The same in every process of this start, and in no other.
    one_machine: bool = True
    restarted: bool = False
    launcher_pid: int | None = None
    is_elastic: bool = False  # An elastic horovodrun will give this process other ranks as hosts come and go.

    def variables(self) -> dict[str, str]:
        """The conventional variables, for libraries that read them."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.world_size, "GROUP_RANK": self.node or 0}
        values |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.local_size}
        return {name: str(value) for name, value in values.items()}


def read_topology(environment: Mapping[str, str] = os.environ) -> Topology:
    """Take one source whole, the innermost first: each inherits the variables of those around it."""
    env = _Variables(environment)
    if "RANK" in env and "WORLD_SIZE" in env:
        topology = _torchrun(env)
    elif "HOROVOD_RANK" in env:
        topology = _horovod(env)
    elif "OMPI_COMM_WORLD_RANK" in env:
        topology = _open_mpi(env)
    elif "SLURM_STEP_NUM_TASKS" in env and 0 <= env.number("SLURM_STEP_ID", 0) <= _LAST_ORDINARY_STEP:
        topology = _slurm_step(env)
    else:
        topology = Topology(restarted=env.requeued)
    if not 0 <= topology.rank < topology.world_size:
        raise ConfigError(
            f"The environment ({topology.source}) gives rank {topology.rank} in a world of {topology.world_size}. "
            "Correct or unset its rank variables."
        )
    return topology


def without_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    """For a launcher whose workers would otherwise take an outer job's rank for their own."""
    return {name: value for name, value in environment.items() if name not in Topology().variables()}


def unused_slurm_nodes(environment: Mapping[str, str] = os.environ) -> int:
    """In a batch script or allocation, outside any step: how many nodes a plain command leaves idle."""
    env = _Variables(environment)
    return 0 if "SLURM_STEP_NUM_TASKS" in env else env.number("SLURM_JOB_NUM_NODES", 1) - 1


def slurm_gpus_on_node(environment: Mapping[str, str] = os.environ) -> int | None:
    """The GPUs that a step has on this node. With GPUs bound to tasks, the variable counts one task's."""
    env = _Variables(environment)
    is_bound = env.keys() & {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU"}
    return None if is_bound else env.number("SLURM_GPUS_ON_NODE", 0) or None


class _Variables(dict[str, str]):
    def number(self, name: str, default: int | None = None) -> int:
        if name not in self and default is not None:
            return default
        try:
            return int(self[name])
        except (KeyError, ValueError):
            raise ConfigError(f"The environment variable {name} should be a number, not {self.get(name)!r}.") from None

    @property
    def requeued(self) -> bool:
        return self.number("SLURM_RESTART_COUNT", 0) > 0

    @property
    def master(self) -> tuple[str, int] | None:
        return (
            (self["MASTER_ADDR"], self.number("MASTER_PORT")) if {"MASTER_ADDR", "MASTER_PORT"} <= set(self) else None
        )


def _torchrun(env: _Variables) -> Topology:
    world_size = env.number("WORLD_SIZE")
    local_size = env.number("LOCAL_WORLD_SIZE", 1)
    under_agent = "TORCHELASTIC_RUN_ID" in env
    return Topology(
        rank=env.number("RANK"),
        world_size=world_size,
        local_rank=env.number("LOCAL_RANK", 0),
        local_size=local_size,
        node=env.number("GROUP_RANK") if "GROUP_RANK" in env else None,
        source="torchrun",
        # The agent may listen on MASTER_PORT itself, so there the address only names the job.
        address=None if under_agent else env.master,
        job=f"torchrun-{env.get('MASTER_ADDR')}-{env.get('MASTER_PORT')}" if under_agent else None,
        one_machine=local_size == world_size,
        restarted=env.requeued or env.number("TORCHELASTIC_RESTART_COUNT", 0) > 0,
        launcher_pid=os.getppid() if under_agent else None,
    )


def _horovod(env: _Variables) -> Topology:
    world_size, local_size = env.number("HOROVOD_SIZE"), env.number("HOROVOD_LOCAL_SIZE", 1)
    server = [env.get(f"HOROVOD_GLOO_RENDEZVOUS_{part}") for part in ("ADDR", "PORT")]
    return Topology(
        rank=env.number("HOROVOD_RANK"),
        world_size=world_size,
        local_rank=env.number("HOROVOD_LOCAL_RANK", 0),
        local_size=local_size,
        node=None,  # HOROVOD_CROSS_RANK is no node number when hosts have unequal slots.
        source="horovod",
        job=f"horovod-{server[0]}-{server[1]}" if all(server) else None,
        is_elastic=env.get("HOROVOD_ELASTIC") == "1",
        one_machine=local_size == world_size,
        restarted=env.requeued,
    )


def _open_mpi(env: _Variables) -> Topology:
    world_size, local_size = env.number("OMPI_COMM_WORLD_SIZE"), env.number("OMPI_COMM_WORLD_LOCAL_SIZE", 1)
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
    return Topology(
        rank=env.number("OMPI_COMM_WORLD_RANK"),
        world_size=world_size,
        local_rank=env.number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
        local_size=local_size,
        node=None,  # OMPI_COMM_WORLD_NODE_RANK is a process's place on its node.
        source="mpi",
        address=None if job else env.master,
        job=f"mpi-{job}" if job else None,
        one_machine=local_size == world_size,
        restarted=env.requeued,
    )


def _slurm_step(env: _Variables) -> Topology:
    """The step's tasks. A launcher decides whether each is a worker, or a node that spawns workers."""
    node, nodes = env.number("SLURM_NODEID", 0), env.number("SLURM_STEP_NUM_NODES", 1)
    tasks = env.number("SLURM_STEP_NUM_TASKS")
    tasks_by_node = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        for _ in range(int(repeats or 1))
    ]
    return Topology(
        rank=env.number("SLURM_PROCID"),
        world_size=tasks,
        local_rank=env.number("SLURM_LOCALID", 0),
        local_size=tasks_by_node[node] if node < len(tasks_by_node) else -(-tasks // nodes),
        node=node,
        source="slurm",
        job="slurm-" + "-".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")),
        one_machine=nodes == 1,
        restarted=env.requeued,
    )
