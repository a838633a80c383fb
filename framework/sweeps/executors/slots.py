"""Places for one trial at a time: a share of this machine, or nodes of an allocation."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from framework.errors import ConfigError
from framework.sweeps import slurm_queue
from framework.utils.cgroups import RUNS_SIDE_BY_SIDE

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    variables: dict[str, str] = field(default_factory=dict)
    cores: Sequence[int] = ()
    nodes: Sequence[str] = ()

    @property
    def stop_signal(self) -> signal.Signals:
        """srun passes SIGUSR1 on, whereas it answers SIGTERM by killing the tasks."""
        return signal.SIGUSR1 if self.nodes else signal.SIGTERM


def machine_slots(
    workers: int, trials: int, at_once: int | None, cores: Sequence[int], gpus: Sequence[str]
) -> list[Slot]:
    """By default, as many as have a GPU, or else a core, for each of `workers`. More than that share."""
    count = min(trials, at_once or max(1, len(gpus or cores) // workers))
    sharing = -(-count * min(workers, len(gpus)) // len(gpus)) if gpus else count
    shared = {RUNS_SIDE_BY_SIDE: str(sharing)} if sharing > 1 else {}
    return [
        Slot(
            shared | ({"CUDA_VISIBLE_DEVICES": ",".join(_share(gpus, number, workers))} if gpus else {}),
            _share(cores, number, max(workers, len(cores) // count)),
        )
        for number in range(count)
    ]


def allocation_slots(nodes: int, at_once: int | None) -> list[Slot]:
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise ConfigError("--here needs an allocation. Run this under salloc or in a batch script, or leave it out.")
    names = slurm_queue.nodes_of_allocation()
    if nodes > len(names):
        raise ConfigError(
            f"slurm.nodes: is {nodes}, and this allocation has {len(names)}. Lower it, or leave out --here."
        )
    return [Slot(nodes=_share(names, number, nodes)) for number in range(len(names) // nodes)][:at_once]


def visible_gpus() -> list[str]:
    from framework.utils import devices

    count, listed = devices.count("cuda"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(number) for number in range(count)]


def _share(items: Sequence[T], number: int, size: int) -> list[T]:
    return list(dict.fromkeys(items[(number * size + offset) % len(items)] for offset in range(size)))
