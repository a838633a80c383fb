"""`lockstep find-lr config=...`"""

import argparse
import math
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from framework.cli.arguments import split_experiment
from framework.config.composition.compose import compose
from framework.config.resolved import Config
from framework.config.schema import Settings
from framework.distributed.environment import read_topology
from framework.errors import ConfigError, LockstepError
from framework.utils.imports import heavy_imports

_FEWEST_UPDATES = 20


def run(options: argparse.Namespace) -> None:
    picture = Path(options.to).expanduser()
    _check_flags(options, picture)
    config = compose(*split_experiment(options))
    scratch = config.folder.root / ".find-lr"  # All nodes see this disk, and their ranks may meet through it.
    settings, peak_keys = _test_settings(config, scratch, options.updates)
    test = (options.min_lr, options.max_lr, options.updates)
    config = config.model_copy(update={"settings": settings, "range_test": test, "older_run": None})

    with heavy_imports():
        from framework.launchers.start import start, start_as_command

    is_main = read_topology().rank == 0
    with _leaving_nothing(scratch, is_main):
        result = (start_as_command if options.owns_process else start)(config)
    if is_main:
        configured = {peak_keys.get(key, key): rate for key, rate in result["configured"].items()}
        _report(configured, result["curve"]["rates"], result["curve"]["losses"], options.updates, picture)


def _check_flags(options: argparse.Namespace, picture: Path) -> None:
    if not 0 < options.min_lr < options.max_lr < math.inf:
        raise ConfigError("--min-lr must be above 0, and --max-lr must be above --min-lr.")
    if options.updates < _FEWEST_UPDATES:
        raise ConfigError(f"--updates must be at least {_FEWEST_UPDATES}.")
    if picture.suffix not in (".png", ".svg", ".pdf") or picture.is_dir():
        raise ConfigError(f"--to: {picture} should name a .png, .svg or .pdf file.")
    if not os.access(picture.parent, os.W_OK):
        raise ConfigError(f"--to: {picture.parent.resolve()} is not a folder that can be written to. Name another.")


def _test_settings(config: Config, scratch: Path, updates: int) -> tuple[Settings, dict[str, str]]:
    """The experiment with no schedule. With it come the keys, such as OneCycleLR's `max_lr`, that overrule an `lr`."""
    values, peak_keys = config.settings.model_dump(), {}
    scheduled = [("optimizer", values["optimizer"], "scheduler", values)]
    for name, spec in values["optimizers"].items():
        scheduled.append((f"optimizers.{name}", spec, f"optimizers.{name}.scheduler", spec))
    for key, optimizer, scheduler_key, holder in scheduled:
        if optimizer and (scheduler := holder.get("scheduler")):
            holder["scheduler"] = None
            if peak := scheduler.get("max_lr"):
                if isinstance(peak, list):
                    raise config.error(f"{scheduler_key}.max_lr", "is a list, and find-lr tests one rate. Give it one.")
                optimizer["lr"], peak_keys[f"{key}.lr"] = peak, f"{scheduler_key}.max_lr"
    if values["launcher"]["_target_"] == "framework.launchers.Elastic":  # It would need checkpoints.
        workers = values["launcher"].get("nproc_per_node")
        values["launcher"] = {"_target_": "framework.launchers.Local", "nproc_per_node": workers}
    values["run_type"], values["env"]["save_dir"] = "train", str(scratch)
    values["parameter_groups"]["frozen_until"] = {}  # The rate must suit all that will be trained.
    values["checkpoint"]["rescue"] = False
    # The updates end first. A model may still need a number of epochs, to build a schedule of its own.
    values["training"] |= {"max_updates": updates, "max_epochs": updates}
    return Settings.model_validate(values), peak_keys


@contextmanager
def _leaving_nothing(scratch: Path, is_main: bool) -> Iterator[None]:
    new_folders = [folder for folder in (scratch, *scratch.parents) if not folder.exists()]
    try:
        yield
    finally:
        if is_main:
            shutil.rmtree(scratch, ignore_errors=True)
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


def _report(
    configured: Mapping[str, Any], rates: list[float], losses: list[float], updates: int, picture: Path
) -> None:
    from framework.optim import rate_curve
    from framework.reports.rate_plot import draw_range_test

    window = rate_curve.window_for(updates)
    key, reference = next(iter(configured.items()))
    turn = rate_curve.turning_point(losses, window)
    has_fallen, problem = rate_curve.has_fallen(losses, window), None
    if turn == updates - 1 and has_fallen:
        problem = f"the loss had not begun to rise at {rates[-1]:g}. Raise --max-lr."
    elif turn >= updates - window and not has_fallen:
        problem = "the loss did not change with the rate. Raise --max-lr, or check that the model gets gradients."
    elif rates[turn] / 10 < rates[0]:
        problem = f"the loss rose from the start, at {rates[0]:g}. Lower --min-lr."
    rate = None if problem else rate_curve.suggested_rate(rates[turn])
    draw_range_test(picture, key, rates, losses, rate_curve.smoothed(losses, window), rate)
    print(f"The curve is in {picture}")
    if rate is None:
        raise LockstepError(f"There is no rate to suggest: {problem}")
    if has_fallen:
        print(f"The loss falls, and rises again above {rates[turn]:.1e}. Train at about a tenth of that:\n")
    else:
        print(f"The loss does not clearly fall, and rises above {rates[turn]:.1e}. Train at a tenth of that or less:\n")
    if key == rate_curve.UNKNOWN_KEY:
        print(f"  Set the rate of the model's own optimizer to {rate:g}, and scale any others with it.")
        return
    print(f"  {shlex.join(f'{name}={own * rate / reference:.3g}' for name, own in configured.items())}")
