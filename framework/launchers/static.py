"""A fixed set of nodes, each started by hand or by a script."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from framework.config.resolved import Config
from framework.distributed.control.address import fixed_address
from framework.distributed.environment import read_topology
from framework.factory.components import Components
from framework.launchers.base import Launcher
from framework.launchers.nodes import Node, refuse_clock, run_node, workers_for
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run_folder.result import Result


class Static(Launcher):
    """Trains on a fixed number of nodes. Every node runs the same command, apart from its `node_rank`.

    Args:
        nnodes: The number of nodes.
        node_rank: This node's number, counted from 0.
        master_addr: The host of node 0.
        master_port: The port on which node 0 listens.
        nproc_per_node: The number of workers on each node. By default there is one for each GPU, or one on a CPU.
    """

    def __init__(
        self,
        nnodes: PositiveInt,
        node_rank: NonNegativeInt,
        master_addr: str,
        master_port: Annotated[int, Field(gt=0, lt=65536)],
        nproc_per_node: PositiveInt | None = None,
    ) -> None:
        if node_rank >= nnodes:
            raise ValueError(f"node_rank counts from 0, so with nnodes={nnodes} it cannot be {node_rank}.")
        self._nodes, self._index, self._requested = nnodes, node_rank, nproc_per_node
        self._address = (master_addr, master_port)

    @staticmethod
    def prefork_count(workers: int) -> int:
        return workers

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        if self._nodes > 1:
            refuse_clock(config)
        workers = workers_for(self._requested, config.settings.training, components)
        node = Node(self._index, self._nodes, workers, read_topology().restarted)
        rendezvous = fixed_address(self._address, self._nodes == 1, config.folder.live)
        return run_node(config, components, node, rendezvous, preforked)
