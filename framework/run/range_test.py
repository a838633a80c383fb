"""`lockstep find-lr`, in one worker: the run's own updates, at a rate that rises each time. Nothing is saved."""

import inspect
import re
from contextlib import closing

import numpy as np

from framework.contracts import implements
from framework.errors import RunFailed, SettingError
from framework.optim.rate_curve import UNKNOWN_KEY, has_diverged, window_for
from framework.optim.scheduled import ScheduledOptimizer
from framework.run.job import Job
from framework.run.training import TrainingRun
from framework.run_folder.result import Result
from framework.training.trainer import Trainer
from framework.utils.console import log, number

_RATE_OF_MODEL = re.compile(r"model\.(.*[._])?(lr|learning_rate)(_\w+)?")
_LINES = 10  # The whole range prints this many lines of progress.


def run_range_test(job: Job, lowest: float, highest: float, updates: int) -> Result:
    """The first rate goes from `lowest` to `highest`, and each of the others keeps its ratio to that one."""
    trainer, _, _ = TrainingRun(job).prepare(job.enter_world())
    optimizers = trainer.state.optimizers.named.values()
    if len(optimizers) > 1 and implements(trainer.state.train_module.rule, "update"):
        raise SettingError(
            "update_rule",
            "steps several optimizers, each perhaps on a loss of its own, so no one loss shows whether a rate is "
            "good.\nCompare whole runs instead, with lockstep sweep.",
        )
    trainer.begin()
    for item in optimizers:
        _remove_schedule(item)
    configured = _configured_rates(job, trainer)
    name, reference = next(iter(configured.items()))
    groups = [group for item in optimizers for group in item.optimizer.param_groups if group.get("lr")]
    ratios = [float(group["lr"]) / reference for group in groups]
    rates, window = np.geomspace(lowest, highest, updates).tolist(), window_for(updates)
    losses: list[float] = []
    log.info(f"Raising {name} from {lowest:g} to {highest:g} in {updates} updates, or until the loss diverges.")
    with closing(trainer.loader.local_batches(trainer.state.progress.position, None)) as local_batches:
        for update, (rate, local_batch) in enumerate(zip(rates, local_batches, strict=False), 1):
            for group, ratio in zip(groups, ratios, strict=True):
                group["lr"] = rate * ratio
            job.coordinator.update = update
            trainer.update(local_batch)
            if (loss := _latest_loss(job, trainer, may_diverge=update > window)) is None:
                break
            losses.append(loss)
            if update % (updates // _LINES) == 0:
                log.info(f"update {update:>{len(str(updates))}}/{updates}  rate {rate:.1e}  loss {number(loss)}")
            if has_diverged(losses, window):
                break
    curve = {"rates": rates[: len(losses)], "losses": losses}
    return Result({"configured": configured, "curve": curve}, job.config.folder.root)


def _remove_schedule(item: ScheduledOptimizer) -> None:
    """A model that makes its own optimizer may make a scheduler too, which has already lowered the rates."""
    item.scheduler = None
    for group in item.optimizer.param_groups:
        if peak := group.get("max_lr") or group.get("initial_lr"):
            group["lr"] = peak


def _configured_rates(job: Job, trainer: Trainer) -> dict[str, float]:
    """Each rate above zero, by the key that sets it."""
    rates = {}
    for item in trainer.state.optimizers.named.values():
        if item.key in job.components:
            rates[f"{item.key}.lr"] = item.optimizer.defaults.get("lr")
        else:
            own = [float(group.get("lr") or 0) for group in item.optimizer.param_groups]
            rates |= _keys_in_model(job, own) or {UNKNOWN_KEY: own[0]}
    rates |= {f"parameter_groups.lr.{name}": rate for name, rate in job.components.rates.items()}
    if not any(rates.values()):
        raise SettingError("optimizer.lr", "is not a number above zero, so there is no rate to raise. Set it to one.")
    return {key: float(rate) for key, rate in rates.items() if rate}


def _keys_in_model(job: Job, rates: list[float]) -> dict[str, float]:
    """The model's arguments that are named like a rate, and hold one of those of the optimizer that it has made."""
    parameters = inspect.signature(job.components["model"].target).parameters
    values = {f"model.{name}": own.default for name, own in parameters.items()} | job.config.values_by_key()
    return {key: value for key, value in values.items() if _RATE_OF_MODEL.fullmatch(key) and value in rates}


def _latest_loss(job: Job, trainer: Trainer, may_diverge: bool) -> float | None:
    """The loss of the whole update, on every rank, or None if it is not finite."""
    losses, loss = trainer.state.losses, None
    try:
        losses.settle()
        if losses.window.sums:  # Only rank 0 has them.
            loss = losses.window.means(trainer.state.train_module.loss_weights)["loss"]
    except RunFailed:
        # At the lowest rates the samples are the cause, and the error names them.
        if job.coordinator.failure or not may_diverge:
            raise
    losses.start_window()
    return job.coordinator.on_rank_zero("loss", lambda: loss)
