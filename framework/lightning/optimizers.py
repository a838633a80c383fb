"""What `configure_optimizers` returns, in each of its forms, and stepping its schedulers when Lightning would."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.errors import SettingError, suggest
from framework.lightning.classes import MANUAL
from framework.lightning.steps import Steps
from framework.optim.scheduled import DEFAULT, ScheduledOptimizer


@dataclass
class SchedulerConfig:
    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


class Schedules:
    def __init__(self, steps: Steps, configs: list[SchedulerConfig]) -> None:
        self._steps, self.configs = steps, configs

    def step(self, interval: str, number: int, watching: bool) -> None:
        """`number` counts from 1: the batch within its epoch, or the epoch."""
        logged = self._steps.trainer.callback_metrics
        for config in self.configs:
            if (config.interval, config.reduce_on_plateau) != (interval, watching) or number % config.frequency:
                continue
            if not watching or config.monitor in logged:
                value = logged[str(config.monitor)] if watching else None
                self._steps.call("lr_scheduler_step", config.scheduler, value)
            elif config.strict:
                problem = f"has a scheduler that monitors {config.monitor!r}, which has not been logged."
                raise _refusal(f"{problem} {suggest(str(config.monitor), logged)}")

    def after_batch(self, batch: int, epoch: int, ends_epoch: bool) -> None:
        self.step("step", batch + 1, watching=False)
        if ends_epoch:
            self.step("epoch", epoch + 1, watching=False)

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [config.scheduler.state_dict() for config in self.configs]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for config, state in zip(self.configs, saved["schedulers"], strict=True):
            config.scheduler.load_state_dict(state)


class ConfiguredOptimizer(ScheduledOptimizer):
    """The module's hooks see its schedulers' steps, so these are made within an update, and not by the engine."""

    used_rates: dict[str, float] | None = None

    @property
    def watches_validation(self) -> bool:
        return False

    def rates(self) -> dict[str, float]:
        return self.used_rates or super().rates()

    def after_batch(self, batch: int, epoch: int, ends_epoch: bool) -> None:
        self.used_rates = super().rates()
        if self.scheduler:
            self.scheduler.after_batch(batch, epoch, ends_epoch)

    def advance_schedule(self, steps: int, done: int, may_precede_step: bool) -> None:
        """Only a resume under a changed schedule has steps to make up."""
        if self.used_rates is None and self.scheduler:
            length = self.settings["updates_per_epoch"] or done + 1
            for epoch, batch in (divmod(update, length) for update in range(done - steps, done)):
                self.scheduler.after_batch(batch, epoch, batch + 1 == length)


def configured_optimizer(steps: Steps, clip_norm: float | None, updates_per_epoch: int | None) -> ConfiguredOptimizer:
    optimizer, configs = _parsed(steps.call("configure_optimizers"))
    steps.trainer.lr_scheduler_configs += configs
    kind = type(optimizer)
    # A resume compares these. An extended run may have another schedule, as under `estimated_stepping_batches`.
    settings = {
        "optimizer": {"_target_": f"{kind.__module__}.{kind.__qualname__}"},
        "groups": [_numbers_in(group) for group in optimizer.param_groups],
        "scheduler": {"first_states": [_numbers_in(config.scheduler.state_dict()) for config in configs]},
        "updates_per_epoch": updates_per_epoch,
    }
    return ConfiguredOptimizer(DEFAULT, optimizer, Schedules(steps, configs), False, "", clip_norm, [], settings)


def _parsed(given: Any) -> tuple[Optimizer, list[SchedulerConfig]]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    monitor = None
    if len(items) == 2 and isinstance(items[0], list):
        optimizers, schedulers = items[0], items[1] if isinstance(items[1], list) else [items[1]]
    elif all(isinstance(item, Mapping) for item in items):
        for item in items:
            _refuse_unknown(item, ("optimizer", "lr_scheduler", "monitor"))
            monitor = item.get("monitor")
        optimizers = [item.get("optimizer") for item in items]
        schedulers = [item["lr_scheduler"] for item in items if item.get("lr_scheduler") is not None]
    else:
        optimizers, schedulers = items, []
    if not optimizers or not all(hasattr(own, "param_groups") for own in optimizers):
        raise _refusal("must return an optimizer, two lists of optimizers and schedulers, or a dict with 'optimizer'.")
    if len(optimizers) > 1:
        raise _refusal(f"returns {len(optimizers)} optimizers. {MANUAL}")
    return optimizers[0], [_config_of(scheduler, monitor) for scheduler in schedulers]


def _config_of(given: Any, monitor: str | None) -> SchedulerConfig:
    values = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _refuse_unknown(values, [own.name for own in fields(SchedulerConfig)])
    if not hasattr(values.get("scheduler"), "state_dict"):
        raise _refusal("returns no 'scheduler' with a state_dict(), which a resume needs.")
    is_plateau = isinstance(values["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"monitor": monitor, "reduce_on_plateau": is_plateau, **values})
    if config.interval not in ("step", "epoch"):
        raise _refusal(f"has the interval {config.interval!r}. Use 'step' or 'epoch'.")
    if config.reduce_on_plateau and config.monitor is None:
        raise _refusal("has a plateau scheduler with no 'monitor'. Name a logged value there.")
    return config


def _refuse_unknown(given: Mapping[str, Any], known: Any) -> None:
    if unknown := [name for name in given if name not in known]:
        raise _refusal(f"returns the key {unknown[0]!r}, which would be ignored. {suggest(unknown[0], known)}")


def _refusal(problem: str) -> SettingError:
    return SettingError("model", f"configure_optimizers() {problem}")


def _numbers_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
