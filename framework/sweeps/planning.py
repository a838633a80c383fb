"""Every trial's config, composed and checked before any is started."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from framework.config import run_hash
from framework.config.composition.compose import Experiment, compose
from framework.config.composition.overrides import Override
from framework.config.composition.sources import Sources
from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.schema import components_of
from framework.config.tree import COMMAND_LINE, locating_settings
from framework.errors import ConfigError, suggest
from framework.sweeps.grid import Values
from framework.sweeps.ledger import Ranking, label
from framework.utils.imports import heavy_imports

_ANY_SIZES = {"num_classes": 100, "num_labels": 100}


@dataclass(frozen=True)
class Planned:
    values: Values
    config: Config
    settings: Values  # What tells it from other trials.

    @property
    def workers(self) -> int | None:
        """Give the number of workers on each node, if the config sets it."""
        count = (self.config.settings.launcher or {}).get("nproc_per_node")
        return None if count is None else int(count)


def plan(
    experiment: Experiment, fixed: Sequence[Override], grid: list[Values], prefixes: Mapping[str, str], sources: Sources
) -> list[Planned]:
    """Trials that come to the same settings, as 1e-3 and 0.001 do, are one."""
    planned: dict[str, Planned] = {}
    for values in grid:
        with blaming(values):
            varied = [Override.of(prefixes.get(key, "") + key, value) for key, value in values.items()]
            config = compose(experiment, [*fixed, *varied], sources, in_sweep=True)
            _check_settings(config)
        settings = run_hash.hashed_settings(config.masked_settings)
        # A sweep may compare what leaves the result alone, such as backends.
        settings |= {key: value for key, value in values.items() if run_hash.is_runtime_setting(key)}
        planned.setdefault(run_hash.full_digest(settings), Planned(values, config, settings))
    return list(planned.values())


def check_components(planned: list[Planned], nodes: int, default_workers: int, metric: str | None) -> Ranking:
    """Import what the trials name, and check its arguments. Return what ranks them."""
    with heavy_imports():
        from framework.factory.components import Components, experiment_scope
        from framework.launchers.nodes import check_world, refuse_unimportable

    ranking = None
    for _, group in itertools.groupby(planned, lambda trial: repr(trial.config.settings.env.user_dir)):
        trials = list(group)
        known: dict[str, Any] = {}
        with experiment_scope(trials[0].config):
            for trial in trials:
                with blaming(trial.values), locating_settings(trial.config.origins):
                    components = Components(trial.config, known)
                    refuse_unimportable(trial.config)
                    check_world(nodes * (trial.workers or default_workers), components)
                ranking = ranking or _ranking(metric, components)
    assert ranking
    return ranking


@contextmanager
def blaming(values: Values) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problem = str(error).replace(f"{COMMAND_LINE}: ", "", 1)  # A grid's values need not come from a command.
        if not values:
            raise ConfigError(problem) from None
        problem += f"\nThis was the trial {label(values)}."
        raise ConfigError(f"{problem} None has been started.", problem=problem) from None


def _check_settings(config: Config) -> None:
    settings = config.settings
    if config.reads_clock:
        raise ConfigError("The config uses ${now:...}, so the sweep could not be continued. Pass a fixed value.")
    if settings.run_type != "train":
        raise config.error("run_type", "a sweep trains. Evaluate a trial with train config=TRIAL/config.yaml.")
    if settings.checkpoint.resume is False:
        raise config.error("checkpoint.resume", "a sweep continues its trials. To start over, name another --folder.")
    if components_of(settings)["launcher"]["_target_"] != "framework.launchers.Local":
        raise config.error(
            "launcher", "a sweep starts its trials itself. Use launcher=local, and slurm.nodes for nodes."
        )


def _ranking(wanted: str | None, components: Any) -> Ranking:
    """Early stopping's metric if that is on, or else the first metric, or else the loss."""
    stopping, metrics = components.config.settings.training.early_stop, components.group("metrics")
    mode, _, name = (wanted or "").rpartition(":")
    if not wanted and stopping.patience:
        mode, name = stopping.mode.replace("auto", ""), stopping.metric
    name = name or next(iter(metrics), "loss")
    owner = name.partition("/")[0]
    # What the user's own code logs is not known before the run, so it needs its direction.
    may_be_logged = mode and (components.group("callbacks") or not components["model"].path.startswith("framework."))
    if (owner not in ("loss", *metrics) and not may_be_logged) or mode not in ("", "min", "max"):
        raise ConfigError(f"metric: '{wanted}' is not NAME, min:NAME or max:NAME. {suggest(name, ['loss', *metrics])}")
    if mode or owner == "loss":
        return Ranking(metric=name, maximise=mode == "max")
    if (maximises := _higher_is_better(metrics[owner])) is None:
        raise ConfigError(f"metric: '{name}' does not say which way is better. Set --metric=min:{name} or max:{name}.")
    return Ranking(metric=name, maximise=maximises)


def _higher_is_better(metric: Component) -> bool | None:
    """A class of torchmetrics that takes a `task` says so only once it is built, for which any sizes will do."""
    said = getattr(metric.target, "higher_is_better", None)
    if not isinstance(said, bool) and not metric.lacking(_ANY_SIZES):
        said = getattr(metric.build(_ANY_SIZES), "higher_is_better", None)
    return said if isinstance(said, bool) else None
