"""Nodes that come and go, and that meet in the run folder."""

from contextlib import closing

from pydantic import NonNegativeInt, PositiveInt

from framework.config.resolved import Config
from framework.errors import SettingError
from framework.factory.components import Components
from framework.launchers.base import Launcher
from framework.launchers.membership.rendezvous import Rendezvous
from framework.launchers.membership.restarts import check_elastic, take_part
from framework.launchers.nodes import check_world, has_finished, workers_for
from framework.launchers.processes.prefork import ELASTIC_STARTS, PreforkedWorker
from framework.run.finished import show_finished
from framework.run_folder.result import Result


class Elastic(Launcher):
    """Trains while nodes come and go. Every node runs the same command.

    Args:
        max_nodes: The most nodes that take part.
        min_nodes: The fewest nodes with which training goes on.
        nproc_per_node: The number of workers on each node. By default there is one for each GPU, or one on a CPU.
        max_restarts: How many times the workers are started again after a failure.
    """

    def __init__(
        self,
        max_nodes: PositiveInt,
        min_nodes: PositiveInt = 1,
        nproc_per_node: PositiveInt | None = None,
        max_restarts: NonNegativeInt = 20,
    ) -> None:
        if min_nodes > max_nodes:
            raise ValueError(f"min_nodes ({min_nodes}) is more than max_nodes ({max_nodes}).")
        self._min_nodes, self._max_nodes = min_nodes, max_nodes
        self._requested, self._max_restarts = nproc_per_node, max_restarts

    @staticmethod
    def most_nodes(max_nodes: int) -> int:
        """`training.micro_batch_size: auto` gives each rank work at this size."""
        return max_nodes

    @staticmethod
    def prefork_count(workers: int) -> int:
        return ELASTIC_STARTS * workers

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        if config.settings.run_type != "train":
            raise SettingError("launcher", "elastic is for training. Evaluate with local or static.")
        check_elastic(config)
        workers = workers_for(self._requested, config.settings.training, components)
        check_world(self._max_nodes * workers, components)
        if has_finished(config, restarted=False):
            return show_finished(config)
        with closing(Rendezvous(config.folder.live, self._min_nodes, self._max_nodes, workers)) as rendezvous:
            result = take_part(config, rendezvous, workers, self._max_restarts, preforked)
        rendezvous.remove()
        return result
