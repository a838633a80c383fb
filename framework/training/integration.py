"""The places at which another library's classes may stand in for parts of a run."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.schema import Training
from framework.config.specs import Specs
from framework.data.builder import DatasetBuilder
from framework.data.loading.batches import SampleReader
from framework.data.loading.loaders import DataLoader
from framework.distributed.backends.base import Backend, World
from framework.errors import SettingError
from framework.evaluation.evaluator import Evaluator
from framework.optim.optimizers import Optimizers
from framework.optim.scheduled import ScheduledOptimizer
from framework.run_folder.resume import binding_record
from framework.step.runner import StepRunner
from framework.utils.console import log


class Integration:
    """This one changes nothing, and serves every config that no subclass applies to. Each worker has an instance."""

    keeps_modes = False  # Whether the model trains in the modes that its constructor has left.

    @classmethod
    def applies(cls, config: Config) -> bool:
        return True

    @classmethod
    def adapt(cls, config: Config) -> Config:
        """Check the config before any worker starts, and return what the run records. A second call changes nothing."""
        return config

    @classmethod
    def stands_in_for(cls, config: Config) -> Collection[str]:
        """Name those of `dataset`, `optimizer`, `losses` and `metrics` that need not follow Lockstep's contracts."""
        return ()

    def __init__(self, config: Config, parts: Mapping[str, Component], world: World, teardown: ExitStack) -> None:
        """`parts` has the components `model` and `dataset`."""
        self.config, self.parts, self.world = config, parts, world
        self.readers: Mapping[str, SampleReader] = {}
        # Once `model` has been called, these take the place of the config's.
        self.rule: Any = None
        self.losses: dict[str, nn.Module] = {}

    def dataset(self, build: Callable[[], DatasetBuilder]) -> DatasetBuilder:
        return build()

    def settings_from_data(self, readers: Mapping[str, SampleReader]) -> dict[str, Any]:
        """Values by dotted key, which become part of the run as those of `auto` do."""
        return {}

    def model(self, build: Callable[[], Any], specs: Specs) -> Any:
        model, config = build(), self.config
        if hasattr(model, "training_step") and config.settings.update_rule is None:
            problem = f"{type(model).__name__}.training_step() is not called: forward() and `losses` take its place."
            # A run that has begun goes on as it began.
            if not any(key.startswith("losses.") for key in config.origins) and not binding_record(config):
                remedy = (
                    "Name its loss under losses or, if that is cross-entropy, set losses.cross_entropy.weight=1.\n"
                    "To run a LightningModule's steps, name its class, or annotate the function that returns it."
                )
                raise SettingError("losses", f"{problem}\n{remedy}")
            log.info(problem)
        return model

    def on_placed(self, backend: Backend) -> None:
        """Once the backend has put the model on its device."""

    def train_loader(self, build: Callable[[Training], DataLoader], settings: Training) -> DataLoader:
        return build(settings)

    def optimizers(
        self, settings: Training, updates_per_epoch: int | None, backend: Backend
    ) -> dict[str, ScheduledOptimizer] | None:
        """Return the optimizers, or None to leave them to the config."""
        return None

    def callbacks(self, optimizers: Optimizers) -> dict[str, Any]:
        """They run before the config's."""
        return {}

    def runner(self, kind: type[StepRunner]) -> Callable[..., StepRunner]:
        return kind

    def scores(self, split: str) -> bool:
        return True

    def evaluation_batches(self, split: str, settings: Training, ranks: int) -> Training:
        """The settings by which a split is cut into batches when it is evaluated."""
        return settings

    def evaluator(self, *arguments: Any) -> Evaluator:
        return Evaluator(*arguments)
