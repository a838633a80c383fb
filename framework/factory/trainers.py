"""The callbacks, the state of a training run, and the runner of its updates."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from framework.config.schema import EarlyStop, Training
from framework.contracts import RunState, implements
from framework.distributed.backends.base import Backend
from framework.errors import SettingError
from framework.factory.components import Components
from framework.factory.datasets import Data
from framework.factory.speedups.speed import unsafe_part
from framework.metrics.adapter import MetricAdapter, higher_is_better
from framework.optim.optimizers import Optimizers
from framework.public import PUBLIC
from framework.step.closure_runner import ClosureRunner
from framework.step.cuda_graphs.graphs import Graphs
from framework.step.cuda_graphs.hint import GraphHint
from framework.step.rule_runner import RuleRunner
from framework.step.runner import StepRunner
from framework.step.train_module import TrainModule
from framework.training.callbacks.base import Callbacks
from framework.training.callbacks.logged import CallbackLog
from framework.training.early_stop import Best, EarlyStopping
from framework.training.integration import Integration
from framework.training.unfreezing import Unfreezing
from framework.utils.recorder import Recorder


def build_callbacks(
    components: Components,
    data: Data,
    train_module: TrainModule,
    optimizers: Optimizers,
    backend: Backend,
    save_dir: Path,
    total_updates: int | None,
) -> Callbacks:
    world, entries = backend.world, components.group("callbacks")
    callbacks = data.integration.callbacks(optimizers)
    callbacks |= {name: item.build(data.info) for name, item in entries.items()}
    run = RunState(
        model=train_module.model,
        optimizer=optimizers.first,
        optimizers={name: item.optimizer for name, item in optimizers.named.items()},
        rule=train_module.rule,
        device=world.device,
        save_dir=save_dir,
        rank=world.rank,
        world_size=world.size,
        total_updates=total_updates,
        coordinator=world.coordinator,
        logged=CallbackLog(backend, has_callbacks=bool(callbacks)),
    )
    return Callbacks(callbacks, run)


def build_runner(
    recorder: Recorder | None,
    train_module: TrainModule,
    wrapped: nn.Module,
    optimizers: Optimizers,
    backend: Backend,
    settings: Training,
    integration: Integration,
) -> StepRunner:
    kind = RuleRunner if implements(train_module.rule, "update") else StepRunner
    if kind is StepRunner and any(item.needs_closure for item in optimizers.named.values()):
        return integration.runner(ClosureRunner)(train_module, wrapped, optimizers, backend, settings)
    runner, world = integration.runner(kind)(train_module, wrapped, optimizers, backend, settings), backend.world
    if recorder:
        runner.graphs = Graphs(recorder, train_module, optimizers, world, is_exact=settings.deterministic is True)
    elif settings.cuda_graph == "auto" and world.device.type == "cuda" and (unsafe := unsafe_part(train_module)):
        is_shipped = any(unsafe in names for names in PUBLIC.values())
        runner.hint = None if is_shipped else GraphHint(world.device, unsafe)
    return runner


def build_unfreezing(components: Components, train_module: TrainModule, backend: Backend) -> Unfreezing | None:
    if not components.frozen_until:
        return None
    if not backend.can_freeze:
        problem = f"{type(backend).__name__} would still step the frozen parameters. Use backend=ddp or fsdp."
        raise SettingError("parameter_groups.frozen_until", problem)
    return Unfreezing(train_module.model, components.frozen_until)


def build_early_stopping(settings: EarlyStop, metrics: Mapping[str, MetricAdapter]) -> EarlyStopping:
    return EarlyStopping(settings, _maximises(settings, metrics), Best())


def refuse_watching_without_val(early_stopping: EarlyStopping, optimizers: Optimizers) -> None:
    problem = "needs a val split with labels, and the dataset has none."
    if early_stopping.is_on:
        raise SettingError("training.early_stop.patience", problem)
    for item in optimizers.named.values():
        if item.watches_validation:
            raise SettingError(item.scheduler_key, problem)


def _maximises(settings: EarlyStop, metrics: Mapping[str, MetricAdapter]) -> bool:
    name = settings.metric.partition("/")[0]
    if settings.mode != "auto" or name == "loss" or settings.patience is None:
        return settings.mode == "max"
    if (maximises := higher_is_better(name, metrics)) is None:
        raise SettingError("training.early_stop.mode", f"'{name}' does not say which way is better. Set min or max.")
    return maximises
