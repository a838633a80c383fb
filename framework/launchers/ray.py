"""Workers as the actors of a Ray cluster."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from framework.config.resolved import Config
from framework.config.snapshot import take_snapshot
from framework.distributed.control.state import DIED
from framework.distributed.signals import handling_stop_signals
from framework.distributed.topology import Topology
from framework.errors import Interrupted, RunFailed, SettingError
from framework.factory.components import Components
from framework.launchers.base import Launcher
from framework.launchers.membership.restarts import RestartPolicy
from framework.launchers.nodes import check_world, has_finished, refuse_outer_ranks
from framework.launchers.processes.prefork import PreforkedWorker
from framework.launchers.processes.remote import remote_workers, shared_folder
from framework.launchers.ray_cluster import await_room, connected
from framework.run.finished import show_finished
from framework.run_folder.result import Result
from framework.utils.console import log
from framework.utils.imports import require


class Ray(Launcher):
    """Starts each worker as an actor of Ray, in one placement group.

    Args:
        workers: The number of workers. By default there is one for each of the cluster's GPUs, or else one.
        address: The cluster's address. Without it or `RAY_ADDRESS`, a cluster is started on this machine.
        cpus_per_worker: The CPU cores that each worker reserves.
        strategy: How the placement group spreads the workers over the nodes.
        max_restarts: How many times the workers are started again after a failure.
        gpus_per_worker: The GPUs that each worker reserves. By default it is one, if the cluster has any.
    """

    def __init__(
        self,
        workers: PositiveInt | None = None,
        address: str | None = None,
        cpus_per_worker: PositiveInt = 1,
        strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK",
        max_restarts: NonNegativeInt = 3,
        gpus_per_worker: Literal[0, 1] | None = None,
    ) -> None:
        self._workers, self._address, self._cpus = workers, address, cpus_per_worker
        self._strategy, self._max_restarts, self._gpus = strategy, max_restarts, gpus_per_worker

    @staticmethod
    def check_arguments() -> None:
        require("ray")

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        outer = refuse_outer_ranks(config)
        check_world(self._workers or 1, components)
        device = config.settings.training.device
        if (self._gpus, device) in ((1, "cpu"), (0, "cuda")):
            raise SettingError(
                "launcher.gpus_per_worker", f"is {self._gpus}, and training.device is {device}. Change one."
            )
        if has_finished(config, outer.restarted):
            return show_finished(config)
        policy, restarted, job = RestartPolicy(self._max_restarts), outer.restarted, f"ray-{uuid.uuid4().hex}"
        with connected(self._address, (self._workers or 1) * self._cpus) as ray, _shipped(config) as (config, library):
            while True:
                try:
                    return self._attempt(ray, config, components, library, job, restarted)
                except RunFailed as error:
                    if error.failure.kind != "lost":
                        raise
                    if reason := policy.refusal(error.failure):
                        log.warning(reason)
                        raise
                    log.warning(f"{error}\nGoing on from the last checkpoint, with new actors.")
                    restarted = restarted or error.failure.update is not None

    def _attempt(
        self, ray: Any, config: Config, components: Components, library: str, job: str, restarted: bool
    ) -> Result:
        device, present = config.settings.training.device, int(ray.cluster_resources().get("GPU", 0))
        # A cluster that scales on demand has no GPU until one is asked for.
        gpus = int(device == "cuda" or (device == "auto" and present > 0)) if self._gpus is None else self._gpus
        if device == "auto" and self._gpus is None and not present and (self._address or "RAY_ADDRESS" in os.environ):
            log.warning(
                "The Ray cluster has no GPU now, so CPUs train. To wait for GPUs, set launcher.gpus_per_worker=1."
            )
        workers = self._workers or gpus * present or 1
        check_world(workers, components)
        with remote_workers(config) as remote, self._actors(ray, workers, gpus, config) as (actors, nodes):
            hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
            with handling_stop_signals(remote.pass_on):
                calls = [
                    actor.work.remote(library, str(remote.mailbox.folder), asdict(topology))
                    for actor, topology in zip(actors, topologies(nodes, job, restarted), strict=True)
                ]

                def ended() -> list[Any]:
                    return list(ray.wait(calls, num_returns=workers, timeout=0)[0])

                remote.wait(lambda: len(ended()) == workers, is_doomed=lambda: len(ended()) > len(remote.results()))
            try:
                silent = calls.index(ended()[0])
                return remote.conclude(silent, hosts[nodes[silent]], DIED)
            except RunFailed as error:
                if remote.signal:  # No restart.
                    raise Interrupted(remote.signal, str(error)) from None
                raise

    @contextmanager
    def _actors(self, ray: Any, workers: int, gpus: int, config: Config) -> Iterator[tuple[list[Any], list[str]]]:
        """Start the actors, and give them with their nodes. Those of one node come together."""
        bundle = {"CPU": self._cpus} | ({"GPU": gpus} if gpus else {})
        with ExitStack() as release:
            group = ray.util.placement_group([bundle] * workers, self._strategy)
            release.callback(ray.util.remove_placement_group, group)
            await_room(group, f"{workers} x {bundle}", config.settings.distributed.timeout)
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            order = sorted(range(workers), key=nodes.get)
            kind, actors = ray.remote(num_cpus=self._cpus, num_gpus=gpus)(_actor_class()), []
            for index in order:
                place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
                actors.append(kind.options(scheduling_strategy=place).remote())
                release.callback(ray.kill, actors[-1])
            yield actors, [nodes[index] for index in order]


def topologies(nodes: list[str], job: str, restarted: bool) -> list[Topology]:
    names = list(dict.fromkeys(nodes))
    return [
        Topology(
            rank=rank,
            world_size=len(nodes),
            local_rank=nodes[:rank].count(node),
            local_size=nodes.count(node),
            node=names.index(node),
            source="lockstep",
            job=job,
            one_machine=len(names) == 1,
            restarted=restarted,
        )
        for rank, node in enumerate(nodes)
    ]


def _actor_class() -> type:
    class LockstepWorker:
        """Ray sends a local class by value, so it runs before Lockstep's copy is on the import path."""

        def work(self, library: str, mailbox: str, topology: dict[str, Any]) -> None:
            import sys

            sys.path.insert(0, library)
            from framework.distributed.topology import Topology
            from framework.launchers.remote_main import work

            work(mailbox, Topology(**topology))

    return LockstepWorker


@contextmanager
def _shipped(config: Config) -> Iterator[tuple[Config, str]]:
    """Copy the user's projects and Lockstep itself into the run folder, which every node can read."""
    with shared_folder(config) as folder:
        snapshot = take_snapshot(folder, config.user_projects)
        copies = [str(snapshot.copy_of(project)) for project in config.user_projects]
        yield config.model_copy(update={"project_copies": copies}), str(snapshot.library)
