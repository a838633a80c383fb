"""Where the engine meets a LightningModule and a LightningDataModule."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from framework.checkpoint.store import CheckpointStore
from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.schema import Training
from framework.config.specs import Specs
from framework.data.builder import DatasetBuilder
from framework.data.loading.batches import SampleReader
from framework.data.loading.loaders import DataLoader
from framework.distributed.backends.base import Backend, World
from framework.errors import SettingError, abridge
from framework.evaluation.evaluator import Evaluator
from framework.lightning.classes import (
    DATA_MODULE,
    MANUAL,
    MODULE,
    STEPS,
    class_in,
    defines,
    is_subclass,
    refuse_uncalled_hooks,
)
from framework.lightning.evaluation import StepEvaluator
from framework.lightning.loaders import Loaders, set_up_stage
from framework.lightning.optimizers import configured_optimizer
from framework.lightning.settings import has_own_loaders, is_set, runs_steps, without_defaults
from framework.lightning.steps import Steps
from framework.lightning.trainer import Logger, Trainer
from framework.lightning.training import Hooks, Runner, RunnerWithClosure
from framework.lightning.whole_batches import SwitchingLoader
from framework.losses.model_loss import ModelLoss
from framework.optim.optimizers import Optimizers
from framework.optim.scheduled import DEFAULT, ScheduledOptimizer
from framework.step.closure_runner import ClosureRunner
from framework.step.runner import StepRunner
from framework.training.integration import Integration
from framework.utils.console import log
from framework.utils.seeding import key, seed_all

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


class LightningData(Integration):
    """Lightning's loaders, for a model that Lockstep trains through `forward` and `losses`."""

    rule_is_own = False

    @classmethod
    def applies(cls, config: Config) -> bool:
        return has_own_loaders(config)

    @classmethod
    def adapt(cls, config: Config) -> Config:
        if kind := class_in(config.settings.dataset, DATA_MODULE):
            refuse_uncalled_hooks(kind, "dataset")
            if not runs_steps(config) and (hooks := [hook for hook in _TRANSFER_HOOKS if defines(kind, hook)]):
                problem = f"{kind.__name__} has {hooks[0]}(), which is called only for a LightningModule's steps."
                raise SettingError("dataset", f"{problem} Move that work to the collate_fn, or to batch_transforms.")
        return config

    @classmethod
    def stands_in_for(cls, config: Config) -> Collection[str]:
        return ["dataset"]

    def __init__(self, config: Config, parts: Mapping[str, Component], world: World, teardown: ExitStack) -> None:
        super().__init__(config, parts, world, teardown)
        self.loaders: Loaders | None = None
        self.specs = Specs()
        training, trainer = config.settings.training, Trainer()
        trainer.global_rank, trainer.local_rank = world.rank, world.coordinator.topology.local_rank
        trainer.max_epochs, trainer.max_steps = training.max_epochs or -1, training.max_updates or -1
        trainer.gradient_clip_val = training.clip_norm
        trainer.default_root_dir = trainer.log_dir = str(config.folder.root)
        trainer.logger = Logger(config.folder.root, world.rank)
        trainer.count_batches, trainer.strategy.root_device = self._count_batches, world.device
        trainer.precision, trainer.run_type = _PRECISIONS.get(training.precision, "32-true"), config.settings.run_type
        self.trainer = trainer
        teardown.callback(self._close)

    def dataset(self, build: Callable[[], DatasetBuilder]) -> DatasetBuilder:
        """Rank 0 loads with the objects that it has prepared with, as in Lightning."""
        if not has_own_loaders(self.config):
            return build()
        if self.loaders is None:
            trainer, has_data_module = self.trainer, self.config.settings.dataset is not None
            if has_data_module:
                trainer.datamodule = self._built("dataset")
                trainer.datamodule.trainer = trainer
            if self.rule_is_own or not has_data_module:
                self.attach(self._built("model"))
            self.loaders = Loaders(self.config, trainer.datamodule, trainer.lightning_module, self.rule_is_own)
            trainer.find_loader = self.loaders.loader
        return self.loaders

    def settings_from_data(self, readers: Mapping[str, SampleReader]) -> dict[str, Any]:
        self.readers = readers
        return self.loaders.training_settings() if self.loaders else {}

    def model(self, build: Callable[[], Any], specs: Specs) -> Any:
        if (module := self.trainer.lightning_module) is None:
            return super().model(build, specs)
        specs.include(self.specs)
        self.describe(module, specs)
        return module if self.rule_is_own else super().model(lambda: module, specs)

    def attach(self, module: Any) -> None:
        self.trainer.lightning_module, module.trainer = module, self.trainer
        self._first_shapes = _shapes(module)
        for own in module.modules():
            if is_subclass(type(own), MODULE):
                own.trainer = self.trainer
                own.log = self.trainer.log

    def describe(self, module: Any, specs: Specs) -> None:
        """`model/` has to set the module up too, if that has built or changed its layers."""
        if _shapes(module) != self._first_shapes:
            spec: dict[str, Any] = {"_target_": "framework.lightning.set_up", "module": specs.describe(module)}
            spec["seed"] = self.config.settings.training.seed
            if (data_module := self.trainer.datamodule) is not None:
                spec["data_module"] = self.specs.describe(data_module) | {"_partial_": True}
            specs.note(module, spec, "model", {})

    def _built(self, name: str) -> Any:
        """Only an argument with no default is filled in: a default, such as that of `data_dir`, keeps its meaning."""
        part, settings = self.parts[name], self.config.settings
        seed_all(key(settings.training.seed, name), self.world.device)
        return part.build({"data_dir": settings.env.data_dir} if "data_dir" in part.lacking(()) else {}, self.specs)

    def _count_batches(self) -> float:
        values = self.config.values_by_key()
        if self.loaders and (loader := self.loaders.loader("train")) is not None:
            values |= self.loaders.training_settings()
            dataset: Any = loader.sampler if hasattr(loader.sampler, "__len__") else loader.dataset
        else:
            dataset = self.readers["train"].dataset if "train" in self.readers else None
        if not hasattr(dataset, "__len__"):
            return math.inf
        batches = len(dataset) / values["training.batch_size"]
        return math.floor(batches) if values["training.drop_last"] else math.ceil(batches)

    def stages(self) -> list[str]:
        return self.loaders.stages if self.loaders else []

    def _close(self) -> None:
        trainer = self.trainer
        trainer.logger.close()
        owners = [owner for owner in (trainer.datamodule, trainer.lightning_module) if owner is not None]
        try:
            for stage in self.stages() if self.world.coordinator.failure is None else ():
                for owner in owners:
                    owner.teardown(stage=stage)
        finally:
            vars(trainer).clear()  # It and the module hold each other.


class LightningSteps(LightningData):
    """A LightningModule with its own steps, on Lightning's loaders or on any dataset."""

    rule_is_own = True
    keeps_modes = True  # Lightning does not call train() either.

    @classmethod
    def applies(cls, config: Config) -> bool:
        return runs_steps(config)

    @classmethod
    def adapt(cls, config: Config) -> Config:
        return without_defaults(super().adapt(config))

    @classmethod
    def stands_in_for(cls, config: Config) -> Collection[str]:
        own = ["optimizer"] if defines(class_in(config.settings.model, MODULE), "configure_optimizers") else []
        return ["losses", "metrics", *own, *(["dataset"] if has_own_loaders(config) else [])]

    def model(self, build: Callable[[], Any], specs: Specs) -> Any:
        if self.rule is not None:  # A baseline builds a second one, to see which weights depend on the seed.
            module = build()
            module.trainer = self.trainer
            for stage in self.stages():
                set_up_stage(module, stage, self.config.settings.training.seed + 1)
            return module
        if self.loaders:
            module = super().model(build, specs)
        else:
            self.attach(module := build())
            if self.world.prepares:  # The other ranks build their model only after this one.
                module.prepare_data()
            for stage in self.stages():
                set_up_stage(module, stage, self.config.settings.training.seed)
            self.describe(module, specs)
        if not module.automatic_optimization and self.config.settings.run_type == "train":
            raise SettingError("model", f"{type(module).__name__} sets automatic_optimization = False.\n{MANUAL}")
        unused = [name for split in STEPS if defines(module, name := f"{split}_dataloader")]
        if unused and self.config.settings.dataset is not None:
            log.info(f"`dataset` takes the place of the module's own {abridge(unused)}.")
        self.rule = Steps(module, self.trainer)
        self.losses = {"training_step": ModelLoss(reduction="mean")}
        self._hooks = Hooks(self.rule, self.config.settings.training.seed)
        return module

    def stages(self) -> list[str]:
        if self.loaders or self.trainer.lightning_module is None:
            return super().stages()
        return ["fit", *({self.config.settings.run_type} & {"test", "predict"})]

    def train_loader(self, build: Callable[[Training], DataLoader], settings: Training) -> DataLoader:
        whole = settings.model_copy(update={"micro_batch_size": settings.batch_size})
        self._loader = SwitchingLoader(build(settings), functools.partial(build, whole))
        return self._loader

    def optimizers(
        self, settings: Training, updates_per_epoch: int | None, backend: Backend
    ) -> dict[str, ScheduledOptimizer] | None:
        if not defines(self.rule.module, "configure_optimizers"):
            return None
        seed_all(key(settings.seed, "optimizers"), backend.world.device)
        return {DEFAULT: configured_optimizer(self.rule, settings.clip_norm, updates_per_epoch)}

    def callbacks(self, optimizers: Optimizers) -> dict[str, Any]:
        self.trainer.optimizers += [item.optimizer for item in optimizers.named.values()]
        store = CheckpointStore(self.config.folder.checkpoints)
        if self.world.coordinator.on_rank_zero("resumes", lambda: bool(store.newest_first())):
            self._hooks.start()
        return {"lightning": self._hooks}

    def runner(self, kind: type[StepRunner]) -> Callable[..., StepRunner]:
        def build(*arguments: Any) -> StepRunner:
            runner = (RunnerWithClosure if kind is ClosureRunner else Runner)(*arguments)
            runner.reader, runner.accepts_parts = self.readers["train"], self._has_own_micro_batch_size
            runner.loader = self._loader
            return runner

        return build

    def scores(self, split: str) -> bool:
        return defines(self.rule.module, STEPS[split])

    def evaluation_batches(self, split: str, settings: Training, ranks: int) -> Training:
        """Each rank gets one whole batch at a time."""
        size = self.config.settings.training.batch_size
        if self.loaders and (loader := self.loaders.loader(split)) is not None:
            size = loader.batch_size or size
            if self.config.settings.run_type == "predict" and self.loaders.collate_may_reorder:
                size = 1  # Only then is each row's sample known.
        elif self._has_own_micro_batch_size:
            size = min(size, settings.known_micro_batch_size or size)
        changes = {"batch_size": size * ranks, "micro_batch_size": size, "deterministic": "auto"}
        return settings.model_copy(update=changes)

    def evaluator(self, *arguments: Any) -> Evaluator:
        evaluator = StepEvaluator(*arguments)
        evaluator.before_test, stopping = self._hooks.end, self.config.settings.training.early_stop
        if stopping.patience and stopping.metric != "loss":  # The training loss must not pass for the validation's.
            evaluator.watched = stopping.metric
        return evaluator

    @property
    def _has_own_micro_batch_size(self) -> bool:
        return is_set(self.config, "training.micro_batch_size") and bool(self.config.settings.training.micro_batch_size)

    def on_placed(self, backend: Backend) -> None:
        if backend.shards_optimizer:
            problem = "shards the training state, and a LightningModule's hooks read it whole. Use backend=ddp."
            raise SettingError("backend", f"{type(backend).__name__} {problem}")
        if self.rule.module.device != backend.world.device:
            self.rule.module.to(backend.world.device)  # Only its own `to` tells it `self.device`.


def set_up(module: nn.Module, data_module: Callable[[], Any] | None = None, seed: int = 0) -> nn.Module:
    """Give a saved LightningModule the layers that it builds in `setup` or `configure_model`.

    Args:
        module: The module, as its constructor has left it.
        data_module: Builds the run's data module, which is set up only if the module asks its trainer for it.
        seed: The run's seed, so that `setup` draws what it drew in training.
    """
    own: Any = module
    own.trainer = _TrainerForLoading()
    own.trainer.lightning_module, own.trainer.build_data_module, own.trainer.seed = module, data_module, seed
    set_up_stage(module, "fit", seed)
    own.trainer = None
    return module


class _TrainerForLoading(Trainer):
    build_data_module: Any = None
    seed = 0

    @functools.cached_property
    def datamodule(self) -> Any:
        if self.build_data_module is None:
            return None
        data_module = self.build_data_module()
        data_module.trainer = self
        data_module.prepare_data()
        set_up_stage(data_module, "fit", self.seed)
        return data_module


def _shapes(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    return {name: None if nn.parameter.is_lazy(own) else getattr(own, "shape", None) for name, own in state.items()}
