"""Settling `auto` for each optimizer's rate and each scheduler's warm-up."""

from functools import partial

from framework.config.tree import as_list
from framework.factory.optimizers import RunLength
from framework.factory.starting_rate import starting_rate
from framework.optim.groups import claim_parameters
from framework.optim.scheduled import DEFAULT
from framework.optim.schedulers import WarmupDecay, warmup_length
from framework.run.job import Job
from framework.step.train_module import TrainModule


def settle_rates(job: Job, train_module: TrainModule) -> None:
    """Settle each optimizer's rate, before a backend wraps the model and may replace its parameters."""
    entries = job.components.group("optimizers")
    claims = claim_parameters(
        train_module, {name: as_list(entry.options["modules"]) for name, entry in entries.items()}
    )
    for name, key in {DEFAULT: "optimizer", **{name: entry.key for name, entry in entries.items()}}.items():
        own = {parameter for parameter in train_module.parameters() if claims.get(id(parameter), DEFAULT) == name}
        job.settle(f"{key}.lr", partial(starting_rate, train_module, own, job.components.rates))


def settle_warmups(job: Job, length: RunLength) -> None:
    for key in ("scheduler", *(f"optimizers.{name}.scheduler" for name in job.components.group("optimizers"))):
        if (scheduler := job.components.get(key)) and scheduler.target is WarmupDecay:
            steps = length.epochs if scheduler.options.get("interval") == "epoch" else length.updates
            job.settle(f"{key}.warmup_updates", partial(warmup_length, steps))
