"""The default launcher: this machine, or the processes that torchrun, SLURM, MPI, Horovod or Kubernetes started."""

from pydantic import PositiveInt

from framework.config.resolved import Config
from framework.distributed.control.address import RendezvousAddress, address_file, fixed_address
from framework.distributed.environment import read_topology, slurm_gpus_on_node, unused_slurm_nodes
from framework.distributed.topology import Topology
from framework.errors import ConfigError, SettingError
from framework.factory.components import Components
from framework.launchers.base import Launcher
from framework.launchers.membership.horovod_elastic import follow_horovodrun
from framework.launchers.nodes import Node, check_world, has_finished, refuse_clock, run_node, workers_for
from framework.launchers.processes.prefork import PreforkedWorker, dismiss
from framework.run.finished import show_finished
from framework.run.worker import run_worker
from framework.run_folder.result import Result
from framework.utils import devices
from framework.utils.console import log


class Local(Launcher):
    """Starts the workers of this node, by itself or under srun, mpirun or torchrun.

    Args:
        nproc_per_node: The number of workers on each node. By default there is one for each GPU, or one on a CPU.
        master_addr: The host of rank 0. It is needed only under an outer launcher that gives its job no id.
        master_port: The port on which rank 0 then listens.
    """

    runs_in_process = True

    def __init__(
        self,
        nproc_per_node: PositiveInt | None = None,
        master_addr: str | None = None,
        master_port: PositiveInt | None = None,
    ) -> None:
        if (master_addr is None) != (master_port is None):
            raise ValueError("set both master_addr and master_port, or neither.")
        self._requested = nproc_per_node
        self._address = (master_addr, master_port) if master_addr and master_port else None

    @staticmethod
    def prefork_count(workers: int) -> int:
        return workers if workers > 1 else 0

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        outer = read_topology()
        if outer.problem and not config.quiet:
            raise ConfigError(outer.problem)
        if outer.is_elastic and config.settings.run_type == "train":
            return follow_horovodrun(config, components, outer, preforked)
        if outer.world_size == 1 and outer.launcher_pid is None:
            return self._on_this_machine(config, components, outer, preforked)
        refuse_clock(config)
        rendezvous = self._rendezvous(config, outer)
        if outer.leads_node and (workers := self._workers(config, components, outer)) > 1:
            _match_workers_and_gpus(config, workers)
            node = Node(outer.rank, outer.world_size, workers, outer.restarted)
            return run_node(config, components, node, rendezvous, preforked)
        if self._requested not in (None, 1, outer.local_size):
            message = f"is {self._requested}, but {outer.source} has started {outer.local_size} on this node."
            raise SettingError(
                "launcher.nproc_per_node", f"{message} Leave it out, or start one task a node with srun or mpirun."
            )
        _match_workers_and_gpus(config, outer.local_size)
        check_world(outer.world_size, components)
        dismiss(preforked)
        return run_worker(config, components, outer, rendezvous)

    def _on_this_machine(
        self, config: Config, components: Components, outer: Topology, preforked: list[PreforkedWorker]
    ) -> Result:
        if (idle := unused_slurm_nodes()) and config.settings.run_type == "train" and not config.quiet:
            raise ConfigError(
                f"This job has {idle + 1} nodes, and without srun the run would use one.\n"
                "Start it with `srun --ntasks-per-node=1 train ...`, or on one node with `srun -N1 -n1 train ...`."
            )
        workers = self._workers(config, components, outer)
        if workers == 1:
            return run_worker(config, components, Topology(restarted=outer.restarted), None)
        _match_workers_and_gpus(config, workers)
        if has_finished(config, outer.restarted):
            return show_finished(config)
        return run_node(config, components, Node(0, 1, workers, outer.restarted), None, preforked)

    def _workers(self, config: Config, components: Components, outer: Topology) -> int:
        return workers_for(self._requested or outer.workers_per_node, config.settings.training, components)

    def _rendezvous(self, config: Config, outer: Topology) -> RendezvousAddress:
        if address := self._address or outer.address:
            return fixed_address(address, outer.one_machine, config.folder.live)
        if outer.job is None:
            raise ConfigError(
                f"This is rank {outer.rank} of {outer.world_size} by the variables of {outer.source}, but nothing says "
                "where rank 0 is.\nSet launcher.master_addr and launcher.master_port, or unset those variables."
            )
        return RendezvousAddress(file=address_file(config.folder.live, outer.job), one_machine=outer.one_machine)


def _match_workers_and_gpus(config: Config, workers: int) -> None:
    """Compare workers and GPUs before any data is fetched. Too many GPUs are no error, since a sweep shares them."""
    gpus, settings = slurm_gpus_on_node(), config.settings
    if gpus is None or gpus == workers or settings.training.device == "cpu":
        return
    message = (
        f"There are {workers} workers on a node with {gpus} GPUs. "
        f"Use --ntasks-per-node={gpus} or 1, and leave launcher.nproc_per_node out."
    )
    if workers < gpus and workers < devices.count():
        log.warning(message)
    elif workers > gpus and (settings.backend or {}).get("transport") != "gloo":
        raise ConfigError(message)
