"""The only module that reads rank variables: of torchrun, Horovod, MPI, SLURM and Kubernetes."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import psutil

from framework.distributed.topology import Topology
from framework.errors import ConfigError
from framework.utils.network import is_loopback

# Step ids above this are SLURM's own: the interactive, batch and extern steps.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
_RANK_VARIABLES = {
    "horovod": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "kubernetes": ("PET_NODE_RANK", "PET_NNODES"),
}
_PALS_LOCAL = ("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
_SHELLS = ("bash", "sh", "dash", "zsh", "fish", "ksh", "csh", "tcsh")


def read_topology(environment: Mapping[str, str] = os.environ) -> Topology:
    """Take one source whole, the innermost first: each inherits the variables of those around it."""
    env = _Variables(environment)
    if not env.keys() >= {"RANK", "WORLD_SIZE"}:
        topology = _around(env)
    elif env.keys() & {"LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"}:
        topology = _torchrun(env)
    else:
        topology = _bare_ranks(env, _around(env))
    if not 0 <= topology.rank < topology.world_size:
        raise ConfigError(
            f"The environment ({topology.source}) gives rank {topology.rank} in a world of {topology.world_size}. "
            "Correct or unset its rank variables."
        )
    return topology


def without_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    """Remove an outer job's ranks, which a launcher's workers would otherwise take for their own."""
    return {name: value for name, value in environment.items() if name not in Topology().variables()}


def unused_slurm_nodes(environment: Mapping[str, str] = os.environ) -> int:
    """Count the nodes that a plain command leaves idle in a batch script or allocation, outside any step."""
    env = _Variables(environment)
    return 0 if "SLURM_STEP_NUM_TASKS" in env else env.number("SLURM_JOB_NUM_NODES", 1) - 1


def slurm_gpus_on_node(environment: Mapping[str, str] = os.environ) -> int | None:
    """The GPUs that a step has on this node. With GPUs bound to tasks, the variable counts one task's."""
    env = _Variables(environment)
    is_bound = env.keys() & {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU"} or any(
        re.search(r"(^|[,+])(gres[/:])?gpu\b", env.get(name, "")) for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
    )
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


def _around(env: _Variables) -> Topology:
    """Read the topology from the variables of a scheduler or an MPI, leaving RANK and WORLD_SIZE aside."""
    in_step = "SLURM_STEP_NUM_TASKS" in env and 0 <= env.number("SLURM_STEP_ID", 0) <= _LAST_ORDINARY_STEP
    if "HOROVOD_RANK" in env:
        return _horovod(env)
    if "OMPI_COMM_WORLD_RANK" in env:
        return _open_mpi(env)
    # srun --mpi=pmi2 sets PMI_RANK too, and says more in its own variables.
    if env.keys() >= {"PMI_RANK", "PMI_SIZE"} and ("MPI_LOCALNRANKS" in env or not in_step):
        return _pmi(env)
    if in_step:
        return _slurm_step(env)
    return _kubernetes(env) if "PET_NNODES" in env else Topology(restarted=env.requeued)


def _bare_ranks(env: _Variables, outer: Topology) -> Topology:
    """RANK and WORLD_SIZE that no torchrun set: a container's hook, an operator or a script did."""
    rank, size, is_worker = env.number("RANK"), env.number("WORLD_SIZE"), "LOCAL_RANK" in env
    if outer.source == "kubernetes" and not is_worker:
        # The operator counts pods in RANK. In WORLD_SIZE it counts pods or, since version 1.7, workers.
        if outer.problem or (rank == outer.rank and size % outer.world_size == 0):
            return outer
    elif outer.source not in ("none", "kubernetes") and (rank, size) == (outer.rank, outer.world_size):
        return replace(outer, address=env.master or outer.address)  # A copy, as Pyxis makes for each task.
    elif outer.problem and size <= env.number("SLURM_STEP_NUM_TASKS", 0):
        return outer
    elif outer.world_size == 1 or (is_worker and size >= outer.world_size + (outer.source != "kubernetes")):
        own = replace(_torchrun(env), source="environment")
        if is_worker or not own.address or size == 1:
            return own
        # Processes that meet on loopback share a machine, and so are workers.
        return replace(own, local_rank=rank) if is_loopback(own.address[0]) else replace(own, leads_node=True)
    names = " and ".join(f"{name}={env[name]}" for name in _RANK_VARIABLES[outer.source] if name in env)
    problem = (
        f"RANK={rank} and WORLD_SIZE={size} contradict {names}.\n"
        "Unset RANK and WORLD_SIZE: Lockstep counts the workers itself."
    )
    return replace(outer, problem=problem)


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
        leads_node=local_size == 1,
    )


def _pmi(env: _Variables) -> Topology:
    """MPICH, Intel MPI and Cray's PALS. MPICH names no job; the token in the address file then tells jobs apart."""
    place, count = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS") if "MPI_LOCALNRANKS" in env else _PALS_LOCAL
    world_size, local_size = env.number("PMI_SIZE"), env.number(count, 1)
    names = ("I_MPI_HYDRA_UUID", "PALS_APID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID")
    return Topology(
        rank=env.number("PMI_RANK"),
        world_size=world_size,
        local_rank=env.number(place, 0),
        local_size=local_size,
        node=None,
        source="mpi",
        job="-".join(["pmi", *(env[name] for name in names if name in env)]),
        one_machine=local_size == world_size,
        restarted=env.requeued,
        leads_node=count in env and local_size == 1,
    )


def _kubernetes(env: _Variables) -> Topology:
    """A pod of a PyTorchJob or TrainJob, whose operator sets the defaults of torchrun's options."""
    fewest, _, most = env["PET_NNODES"].partition(":")
    nodes, workers = int(fewest) if fewest.isdecimal() else 0, env.get("PET_NPROC_PER_NODE", "")
    if not nodes or most not in ("", fewest) or (nodes > 1 and "PET_NODE_RANK" not in env):
        problem = (
            f"PET_NNODES={env['PET_NNODES']} asks for an elastic job, and this pod would train alone.\n"
            f"Set launcher=elastic launcher.min_nodes={fewest} launcher.max_nodes={most or fewest}."
        )
        return Topology(source="kubernetes", problem=problem)
    has_master = env.keys() >= {"PET_MASTER_ADDR", "PET_MASTER_PORT"}
    return Topology(
        rank=env.number("PET_NODE_RANK", 0),
        world_size=nodes,
        node=env.number("PET_NODE_RANK", 0),
        source="kubernetes",
        address=(env["PET_MASTER_ADDR"], env.number("PET_MASTER_PORT")) if has_master else env.master,
        one_machine=nodes == 1,
        leads_node=True,
        workers_per_node=int(workers) or None if workers.isdecimal() else None,
    )


def _slurm_step(env: _Variables) -> Topology:
    """The step's tasks. A launcher decides whether each is a worker, or a node that spawns workers."""
    node, nodes = env.number("SLURM_NODEID", 0), env.number("SLURM_STEP_NUM_NODES", 1)
    tasks = env.number("SLURM_STEP_NUM_TASKS")
    if tasks > 1 and "SLURM_PTY_PORT" in env and _is_interactive_shell(env.number("SLURM_TASK_PID", 0)):
        problem = (
            f"This shell is one of the {tasks} tasks of `srun --pty`, and the others have not run the command.\n"
            f"Start them all with `srun --overlap --ntasks={tasks} train ...`, or one with --nodes=1 --ntasks=1."
        )
        return Topology(restarted=env.requeued, problem=problem)
    tasks_by_node = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        for _ in range(int(repeats or 1))
    ]
    local_size = tasks_by_node[node] if node < len(tasks_by_node) else -(-tasks // nodes)
    return Topology(
        rank=env.number("SLURM_PROCID"),
        world_size=tasks,
        local_rank=env.number("SLURM_LOCALID", 0),
        local_size=local_size,
        node=node,
        source="slurm",
        job="slurm-" + "-".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")),
        one_machine=nodes == 1,
        restarted=env.requeued,
        leads_node=tasks == nodes,
    )


def _is_interactive_shell(pid: int) -> bool:
    try:
        program, *arguments = psutil.Process(pid).cmdline()
    except (psutil.Error, ValueError):
        return False
    return os.path.basename(program).lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)
