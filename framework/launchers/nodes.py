"""What the launchers share: how many workers a node has, and running them once."""

import os
from dataclasses import dataclass

from framework.config.resolved import Config
from framework.config.schema import Training, components_of
from framework.distributed.control.address import RendezvousAddress
from framework.distributed.environment import read_topology
from framework.distributed.signals import handling_stop_signals, pausing_descendants
from framework.distributed.topology import Topology
from framework.errors import ConfigError, SettingError
from framework.factory.components import Components
from framework.launchers.processes.group import WorkerGroup
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run_folder import resume
from framework.run_folder.result import Result
from framework.utils import devices


@dataclass(frozen=True)
class Node:
    index: int
    nodes: int
    workers: int
    restarted: bool

    def topologies(self) -> list[Topology]:
        return [
            Topology(
                rank=self.index * self.workers + local_rank,
                world_size=self.nodes * self.workers,
                local_rank=local_rank,
                local_size=self.workers,
                node=self.index,
                source="lockstep",
                one_machine=self.nodes == 1,
                restarted=self.restarted,
                launcher_pid=os.getpid(),
            )
            for local_rank in range(self.workers)
        ]


def workers_for(requested: int | None, settings: Training, components: Components) -> int:
    devices.choose(settings.device)  # It refuses one that is absent.
    gpus = devices.count(settings.device)
    return requested or min(gpus or 1, _world_limit(components) or gpus or 1)


def check_world(world_size: int, components: Components) -> None:
    backend = components["backend"].build({"world_size": world_size})
    if world_size > (backend.max_world_size or world_size):
        raise SettingError("backend", f"{components['backend'].path} cannot run {world_size} workers. Use backend=ddp.")
    backend.check_world_size(world_size)


def refuse_clock(config: Config) -> None:
    if config.reads_clock:
        raise ConfigError(
            "The config uses ${now:...}, which differs among processes that are started separately.\n"
            "Pass the value in, as in env.save_dir=runs/$SLURM_JOB_ID."
        )


def refuse_unimportable(config: Config) -> None:
    for key, spec in components_of(config.settings).items():
        if "'__main__." in repr(spec):
            message = "is defined in the running script or notebook, which workers cannot import."
            raise SettingError(f"{key}._target_", f"{message} Move it into a project.")


def refuse_outer_ranks(config: Config) -> Topology:
    """Refuse ranks that another launcher has set, since this one starts every worker of the job."""
    if (outer := read_topology()).world_size > 1:
        raise SettingError("launcher", f"would start the workers, but {outer.source} already has. Use launcher=local.")
    refuse_unimportable(config)
    return outer


def has_finished(config: Config, restarted: bool) -> bool:
    """Return whether the run has finished already, so that no worker need start."""
    trains = config.settings.run_type == "train" and not config.diagnoses
    return trains and resume.decide(config, restarted).finished


def run_node(
    config: Config,
    components: Components,
    node: Node,
    rendezvous: RendezvousAddress | None,
    preforked: list[PreforkedWorker],
) -> Result:
    """Without a `rendezvous`, the workers are the whole job, and meet on loopback."""
    check_world(node.nodes * node.workers, components)
    refuse_unimportable(config)
    with (
        WorkerGroup(config, node.workers, preforked) as group,
        handling_stop_signals(group.pass_on),
        pausing_descendants(),
    ):
        group.assign(node.topologies(), rendezvous or group.private_rendezvous)
        return group.wait()


def _world_limit(components: Components) -> int | None:
    return getattr(components["backend"].target, "max_world_size", None)
