"""A process's place in its job."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Topology:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int | None = 0  # None where the launcher does not say; host names then decide.
    source: Literal["none", "lockstep", "torchrun", "horovod", "mpi", "slurm", "kubernetes", "environment"] = "none"
    address: tuple[str, int] | None = None  # Where rank 0 is to listen, if that is fixed.
    job: str | None = None  # The same in every process of this start, and in no other.
    one_machine: bool = True
    restarted: bool = False
    launcher_pid: int | None = None
    is_elastic: bool = False  # An elastic horovodrun will give this process other ranks as hosts come and go.
    leads_node: bool = False  # It is its node's only process, and so starts the node's workers.
    workers_per_node: int | None = None  # If the outer launcher says how many.
    problem: str | None = None  # Why these variables cannot give a job its ranks. Other launchers need none.

    def variables(self) -> dict[str, str]:
        """The conventional variables, for libraries that read them."""
        values = {"RANK": self.rank, "WORLD_SIZE": self.world_size, "GROUP_RANK": self.node or 0}
        values |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.local_size}
        return {name: str(value) for name, value in values.items()}
