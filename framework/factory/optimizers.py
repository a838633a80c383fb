"""The optimizers and their schedulers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.config.instantiate import Component
from framework.config.schema import ParameterGroups, Training
from framework.config.tree import as_list
from framework.distributed.backends.base import Backend
from framework.errors import SettingError
from framework.factory.checks.optimizer_limits import (
    groups_for_optimizer,
    refuse_closures,
    refuse_levelled_rates,
    refuse_unfed_plateaus,
    refuse_unsaid_interval,
)
from framework.factory.components import RUN_LENGTH, Components
from framework.factory.speedups.speed import can_fuse
from framework.metrics.adapter import MetricAdapter, higher_is_better
from framework.optim.groups import Group, claim_parameters, parameter_groups
from framework.optim.optimizers import Optimizers
from framework.optim.scheduled import DEFAULT, ScheduledOptimizer
from framework.step.train_module import TrainModule
from framework.training.integration import Integration


class RunLength(NamedTuple):
    """The length of the run. A number is None where a stream does not tell it."""

    updates: int | None
    epochs: int | None
    updates_per_epoch: int | None

    @classmethod
    def of(cls, settings: Training, updates_per_epoch: int | None) -> "RunLength":
        by_epochs = settings.max_epochs and updates_per_epoch and settings.max_epochs * updates_per_epoch
        updates = min(filter(None, (settings.max_updates, by_epochs)), default=None)
        epochs = -(-updates // updates_per_epoch) if updates and updates_per_epoch else settings.max_epochs
        return cls(updates, epochs, updates_per_epoch)


def build_optimizers(
    components: Components,
    train_module: TrainModule,
    grouping: ParameterGroups,
    settings: Training,
    length: RunLength,
    metrics: Mapping[str, MetricAdapter],
    backend: Backend,
    integration: Integration,
) -> Optimizers:
    named = integration.optimizers(settings, length.updates_per_epoch, backend)
    if named is None:
        named = _from_config(components, train_module, grouping, settings, length, metrics, backend)
    refuse_closures(named, train_module, settings, backend)
    scaler = torch.amp.GradScaler(backend.world.device.type, enabled=settings.precision == "fp16")
    return Optimizers(train_module, named, scaler)


def _from_config(
    components: Components,
    train_module: TrainModule,
    grouping: ParameterGroups,
    settings: Training,
    length: RunLength,
    metrics: Mapping[str, MetricAdapter],
    backend: Backend,
) -> dict[str, ScheduledOptimizer]:
    """Each of `optimizers` takes its `modules`, and `optimizer` takes the rest."""
    entries = components.group("optimizers")
    patterns = {name: as_list(entry.options["modules"]) for name, entry in entries.items()}
    claims = claim_parameters(train_module, patterns)
    multipliers = dict.fromkeys(train_module.head_parameters, grouping.head_lr_multiplier or 1.0)
    model, others = train_module.model, _outside_model(train_module)
    groups = parameter_groups(model, others, components.rates, grouping.no_decay, grouping.layer_decay, multipliers)
    # A checkpoint holds these, and a key that it lacks would look like a changed schedule.
    of_rates = grouping.model_dump(exclude={"frozen_until"}, exclude_none=True)
    shared = {"parameter_groups": of_rates} | ({"modules": patterns} if patterns else {})
    if "optimizer" in components:
        entries = {DEFAULT: components["optimizer"], **entries}
    else:
        _refuse_unclaimed(train_module, claims)
    named = {}
    for name, entry in entries.items():
        own = _groups_of(name, groups, claims)
        if not own:
            remedy = "The entries of optimizers take them all: set optimizer=null." if claims else "Check the model."
            raise SettingError(entry.key, f"has no parameter to train. {remedy}")
        scheduler = components.get("scheduler" if name == DEFAULT else f"{entry.key}.scheduler")
        refuse_unsaid_interval(scheduler)
        clip_norm = entry.options.get("clip_norm", settings.clip_norm)
        own = groups_for_optimizer(entry, own, train_module, backend)
        named[name] = _scheduled(
            name, entry, scheduler, own, length, clip_norm, shared, _plateau_mode(scheduler, metrics)
        )
    refuse_unfed_plateaus(named)
    return named


def _plateau_mode(scheduler: Component | None, metrics: Mapping[str, MetricAdapter]) -> dict[str, str]:
    """torch's default is to minimise, which would cut the rate while an accuracy rises."""
    is_plateau = scheduler and isinstance(scheduler.target, type) and issubclass(scheduler.target, ReduceLROnPlateau)
    if not scheduler or not is_plateau or not scheduler.takes("mode"):
        return {}
    if (maximises := higher_is_better(name := scheduler.options.get("metric", "loss"), metrics)) is None:
        message = f"'{name}' does not say which way is better. Set {scheduler.key}.mode to min or max."
        raise SettingError(f"{scheduler.key}.mode", message)
    return {"mode": "max"} if maximises else {}


def _outside_model(train_module: TrainModule) -> list[nn.Parameter]:
    """Return the parameters of the losses, and those that the update rule trains."""
    rule, losses = train_module.rule, list(train_module.losses.parameters())
    return losses + ([p for p in rule.parameters() if p.requires_grad] if isinstance(rule, nn.Module) else [])


def _refuse_unclaimed(train_module: TrainModule, claims: Mapping[int, str]) -> None:
    for name, parameter in train_module.named_parameters():
        if parameter.requires_grad and id(parameter) not in claims:
            message = f"is null, so nothing would train {name.removeprefix('model.')}."
            raise SettingError("optimizer", f"{message} Add it to an optimizer's modules, or freeze it.")


def _groups_of(name: str, groups: list[Group], claims: Mapping[int, str]) -> list[Group]:
    own = [group.only(lambda parameter: claims.get(id(parameter), DEFAULT) == name) for group in groups]
    return [group for group in own if group.options["params"]]


def _scheduled(
    name: str,
    entry: Component,
    scheduler: Component | None,
    groups: list[Group],
    length: RunLength,
    clip_norm: float | None,
    shared: Mapping[str, Any],
    mode: Mapping[str, str],
) -> ScheduledOptimizer:
    injected: dict[str, Any] = {"params": [group.options for group in groups]}
    if can_fuse(entry.target, entry.spec, [parameter for group in groups for parameter in group.options["params"]]):
        injected["fused"] = True
    optimizer = entry.build(injected)
    for group, built in zip(groups, optimizer.param_groups, strict=False):
        if group.scale != 1:
            built["lr"] = built["lr"] * group.scale
    options = scheduler.options if scheduler else {}
    by_epoch = options.get("interval") == "epoch"
    steps = length.epochs if by_epoch else length.updates
    if scheduler and scheduler.argument("epochs") and scheduler.argument("steps_per_epoch"):
        steps = None  # OneCycleLR would prefer the run's length to them.
    lengths = {key: steps for key in RUN_LENGTH if steps and scheduler and scheduler.takes(key)}
    schedule = scheduler and scheduler.build({"optimizer": optimizer, **lengths, **mode})
    refuse_levelled_rates(groups, optimizer)
    return ScheduledOptimizer(
        name=name,
        optimizer=optimizer,
        scheduler=schedule,
        by_epoch=by_epoch,
        plateau_metric=options.get("metric", "loss"),
        clip_norm=clip_norm,
        owners=[group.owner for group in groups],
        settings={"optimizer": entry.spec, "scheduler": scheduler and scheduler.spec, **shared, **lengths},
    )
