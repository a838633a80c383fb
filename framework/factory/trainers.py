"""The optimizer, callbacks and the loop around them."""

from typing import Any

import torch

from framework.config import run_hash
from framework.config.resolved import Config
from framework.data.loading.loaders import DataLoader
from framework.distributed.backends.base import Backend
from framework.factory.components import RUN_LENGTH, Components
from framework.factory.datasets import Data
from framework.factory.speed import can_fuse
from framework.metrics.adapter import MetricAdapter
from framework.optim.groups import parameter_groups
from framework.optim.optimizers import Optimization
from framework.step.loss_log import LossLog
from framework.step.train_module import TrainModule
from framework.training.callbacks.base import Callbacks, RunState
from framework.training.early_stop import Best, EarlyStopping
from framework.training.state import TrainingState


def total_updates(config: Config, loader: DataLoader) -> int | None:
    """None for a stream that runs by epochs."""
    settings = config.settings.training
    by_epochs = settings.max_epochs and loader.updates_per_epoch and settings.max_epochs * loader.updates_per_epoch
    return min(filter(None, (settings.max_updates, by_epochs)), default=None)


def build_training_state(
    components: Components,
    data: Data,
    train_module: TrainModule,
    metrics: dict[str, MetricAdapter],
    loader: DataLoader,
    backend: Backend,
    config: Config,
) -> TrainingState:
    settings, world, total = config.settings.training, backend.world, total_updates(config, loader)
    coordinator = world.coordinator
    optimization = _build_optimization(components, train_module, total, world.device, config)
    size = len(data.readers["train"].dataset) if loader.updates_per_epoch else None
    run = RunState(
        model=train_module.model,
        optimizer=optimization.optimizer,
        device=world.device,
        save_dir=config.folder.root,
        rank=coordinator.rank,
        world_size=coordinator.world_size,
        total_updates=total,
        _coordinator=coordinator,
    )
    return TrainingState(
        train_module=train_module,
        optimization=optimization,
        callbacks=Callbacks({name: item.build(data.info) for name, item in components.group("callbacks").items()}, run),
        early_stopping=EarlyStopping(settings.early_stop, _maximises(config, metrics), Best()),
        losses=LossLog(backend),
        batch_size=settings.batch_size,
        stream_world_size=None if loader.updates_per_epoch else coordinator.world_size,
        data_facts={"training samples": size, **(data.savable_info or {})},
        settings_digest=run_hash.digest(run_hash.hashed_settings(config.settings)),
    )


def _build_optimization(
    components: Components, train_module: TrainModule, total: int | None, device: torch.device, config: Config
) -> Optimization:
    settings = config.settings
    scaled = settings.training.precision == "fp16"
    injected: dict[str, Any] = {
        "params": parameter_groups(
            train_module.model, train_module.losses, components.rates, settings.parameter_groups.no_decay
        )
    }
    if can_fuse(components["optimizer"].target, settings.optimizer or {}, train_module):
        injected["fused"] = True
    optimizer = components["optimizer"].build(injected)
    rate_settings: dict[str, Any] = settings.model_dump(include={"optimizer", "scheduler", "parameter_groups"})
    scheduler, watched = None, "loss"
    if "scheduler" in components:
        part = components["scheduler"]
        lengths = {name: total for name in RUN_LENGTH if total and part.takes(name)}
        scheduler, watched = part.build({"optimizer": optimizer, **lengths}), part.options.get("metric", "loss")
        rate_settings |= lengths
    return Optimization(
        train_module, optimizer, scheduler, torch.amp.GradScaler(device.type, enabled=scaled), watched, rate_settings
    )


def _maximises(config: Config, metrics: dict[str, MetricAdapter]) -> bool:
    settings = config.settings.training.early_stop
    name = settings.metric.partition("/")[0]
    if settings.mode != "auto" or name == "loss" or settings.patience is None:
        return settings.mode == "max"
    watched = next(adapter for key, adapter in metrics.items() if key.partition("/")[0] == name)
    higher_is_better = getattr(watched.metric, "higher_is_better", None)
    if higher_is_better is None:
        raise config.error("training.early_stop.mode", f"'{name}' does not say which way is better. Set min or max.")
    return bool(higher_is_better)
