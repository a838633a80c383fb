"""What training and evaluating share within one worker."""

import gc
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from framework.config import recorded, run_hash
from framework.config.resolved import Config
from framework.distributed.backends.base import Backend, World
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.placement import find_placement
from framework.errors import Failure
from framework.factory.checks.targets import with_target_kinds
from framework.factory.components import Components
from framework.factory.datasets import Data, load_data
from framework.factory.generation import has_prompts, room_for_answers
from framework.factory.pretrained import decide
from framework.factory.scales import with_scales
from framework.factory.tasks import with_tasks
from framework.run_folder.init_from import (
    inherited_decoding,
    inherited_info,
    inherited_order,
    inherited_words,
    recorded_decisions,
)
from framework.run_folder.result import Result, describe
from framework.run_folder.resume import binding_record
from framework.run_folder.shared_choices import shared_choice
from framework.utils import devices
from framework.utils.activity import doing
from framework.utils.console import file_output, log
from framework.utils.files import RunFolder


@dataclass
class Job:
    config: Config
    components: Components
    coordinator: Coordinator
    teardown: ExitStack  # Unwinds after a failure has been reported, so that the cause arrives before its echoes.
    allow: Callable[[Failure, float], None] = lambda failure, seconds: None  # The time left to end, after a failure.
    stops_at_safe_points: bool = False  # Until then there is nothing to save, and a signal stops the rank at once.
    runs_passes: bool = False  # Until then, a lack of memory is not due to the size of a micro-batch.
    on_settled: Callable[[], None] = lambda: None  # For a run that has written its config already.
    _unannounced: dict[str, Any] | None = field(default_factory=dict)  # Choices; None once the run is set up.

    @doing("waiting for the workers")
    def __post_init__(self) -> None:
        self.config = self.components.integration.adapt(self.config)

    def enter_world(self) -> World:
        """Wait for every rank to start, and take this rank's share of its machine."""
        placement = find_placement(self.coordinator)
        self._recall()
        topology, settings = self.coordinator.topology, self.config.settings
        device = devices.choose(settings.training.device, topology.local_rank)
        if settings.training.device == "auto" and devices.accelerator("mps"):
            log.info("Training on the CPU. For this Mac's GPU, set training.device=mps.")
        prepares = placement.leads_node if settings.distributed.prepare_on == "node" else topology.rank == 0
        world = World(self.coordinator, placement, device, prepares)
        devices.activate(device, self.teardown)
        _set_threads(world)
        return world

    def settle(self, key: str, choose: Callable[[], Any]) -> Any:
        """The value of a dotted key. If it is `auto`, rank 0 chooses it, and it is part of the run from then on.

        All ranks call this together. It replaces `config` and `components`, so read those again afterwards.
        """
        if self.config.values_by_key().get(key) == recorded.AUTO:
            self.settle_all(lambda: {key: choose()})
        return self.config.values_by_key().get(key)

    def settle_all(self, choose: Callable[[], Mapping[str, Any]]) -> None:
        """As `settle`, for those of the chosen keys that are `auto`."""
        values = self.config.values_by_key()

        def for_open_keys() -> dict[str, Any]:
            own = {key: value for key, value in choose().items() if values.get(key) == recorded.AUTO}
            return {key: shared_choice(self.config, key, value) for key, value in own.items()}

        with self.coordinator.no_timeout():
            taken = self.coordinator.on_rank_zero("settle", for_open_keys)
        if taken:
            self.take_choices(taken)

    def take_choices(self, values: Mapping[str, Any]) -> None:
        """For values of `auto` on which the ranks have agreed."""
        if self._unannounced is None:
            log.info(f"Chosen for auto: {_listed(values)}.")
        else:
            self._unannounced |= values
        self._take(values)
        self.on_settled()

    def announce_choices(self) -> None:
        """Name all that has been chosen so far in one line. A later choice is named as it is made."""
        if self._unannounced:
            log.info(f"Chosen for auto: {_listed(self._unannounced)}.")
        self._unannounced = None

    def _recall(self) -> None:
        """A run that has begun keeps its recorded value for each key that the command leaves to Lockstep."""
        config = self.config
        if config.diagnoses:
            return
        values = self.coordinator.on_rank_zero(
            "recorded settings", lambda: recorded.recalled_values(binding_record(config), config)
        )
        asked = run_hash.deciding_settings(config.settings)
        if shown := {key: value for key, value in values.items() if key in asked}:
            log.info(f"As the run began: {_listed(shown)}.")
        if values:
            self._take(values)

    def _take(self, values: Mapping[str, Any]) -> None:
        self.config = self.config.with_settled(values)
        self.components = self.components.for_settled(self.config)

    @doing("loading the data")
    def load_data(
        self,
        splits: Sequence[str],
        world: World,
        saved_info: Mapping[str, Any] | None = None,
        is_baseline: bool = False,
    ) -> Data:
        settings = self.config.settings
        inherited = inherited_words(settings.checkpoint, self.config.folder) if saved_info is None else {}
        if saved_info is None and settings.run_type != "train":
            inherited |= inherited_decoding(settings.checkpoint, self.config.folder)
        with self.coordinator.no_timeout():
            pretrained = self.coordinator.on_rank_zero(
                "pretrained", lambda: decide(self.components["model"], recorded_decisions(self.config))
            )
        parts = {key: self.components[key] for key in ("model", "dataset")}
        data = load_data(
            self.components,
            self.components.integration(self.config, parts, world, self.teardown),
            splits,
            world,
            seed=settings.training.seed,
            run_type=settings.run_type,
            injected={**inherited, "data_dir": settings.env.data_dir, "shard_cache_gb": settings.env.shard_cache_gb},
            pretrained=pretrained,
            saved_info=saved_info,
            class_order=inherited_order(settings.checkpoint, self.config.folder, settings.run_type == "train"),
        )
        if not data.readers:
            return data
        if values := data.integration.settings_from_data(data.readers):
            log.info(f"As the dataset's loader has them: {_listed(values)}.")
            self._take(values)
        source = inherited_info(settings.checkpoint, self.config.folder) if saved_info is None else {}
        if not is_baseline:  # Its model gives the targets in their own units already.
            data = with_scales(data, self.components, source, trains=settings.run_type == "train")
        data = with_tasks(with_target_kinds(data, self.components))
        if has_prompts(data):
            self.settle("generation.max_new_tokens", lambda: room_for_answers(data, settings.generation))
        return data

    def log_to(self, folder: RunFolder) -> None:
        self.teardown.enter_context(file_output(folder.logs / f"rank{self.coordinator.rank}.log"))

    @doing("connecting the workers")
    def start_backend(self, world: World) -> Backend:
        """After the data is prepared and the model built: no process group exists while one rank works alone."""
        backend: Backend = self.components["backend"].build({"world_size": self.coordinator.world_size})
        if backend.max_world_size != 1:
            self.teardown.callback(gc.collect)  # Hooks tie a wrapped model and its process group into cycles.
        self.teardown.callback(lambda: backend.teardown(failed=self.coordinator.failure is not None))
        self.coordinator.on_failure(lambda _: backend.abort())
        self.coordinator.barrier("model built")
        backend.setup(world)
        return backend


def announce(splits: dict[str, Any], folder: RunFolder) -> Result:
    for split, values in splits.items():
        log.info(f"{split:5}  {describe(values)}")
    log.info(f"Results are in {folder.root}")
    return Result(splits, folder.root)


def _listed(values: Mapping[str, Any]) -> str:
    """Show the values as a command would set them."""
    shown = {
        key: own if isinstance(own, str) else json.dumps(own, separators=(",", ":")) for key, own in values.items()
    }
    return ", ".join(f"{key}={value}" for key, value in shown.items())


def _set_threads(world: World) -> None:
    threads = torch.get_num_threads()
    # Also to the same number: after a fork this renews torch's thread pool, which autograd's threads would race to do.
    torch.set_num_threads(threads if "OMP_NUM_THREADS" in os.environ else min(threads, world.placement.cores))
