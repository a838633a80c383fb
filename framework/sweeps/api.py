"""`framework.sweep`, and the same from a command line."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.config.composition.compose import Experiment
from framework.config.composition.overrides import Overrides, parse_overrides
from framework.config.config_name import ConfigName
from framework.distributed.environment import read_topology, unused_slurm_nodes
from framework.errors import ConfigError
from framework.sweeps import states
from framework.sweeps.algorithms import read_algorithm
from framework.sweeps.controller import Request, SweepController
from framework.sweeps.executors.slurm_options import SlurmOptions
from framework.sweeps.flags import EXAMPLES, add_sweep_flags
from framework.sweeps.grid import SEED, Choice, Grid, Uniform, Values, expand
from framework.sweeps.grid_parser import SweepArguments, parse_arguments
from framework.sweeps.ledger import SweepFolder
from framework.sweeps.results import watching
from framework.sweeps.search import Search
from framework.sweeps.space import Space
from framework.utils.commands import Parser, exit_code_of
from framework.utils.console import log, screen_output

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Script:
    """What a call says. The command line lies over it."""

    config: Experiment
    name: str
    grid: Grid = field(default_factory=dict)
    overrides: Overrides = ()
    seeds: int | Sequence[int] | None = None
    draws: int | None = None
    slurm: Mapping[str, Any] | None = None
    at_once: int | None = None
    metric: str | None = None
    folder: str | os.PathLike[str] | None = None
    sampler: str | Mapping[str, Any] | None = None
    pruner: str | Mapping[str, Any] | None = None


def sweep(
    config: Experiment,
    grid: Grid | None = None,
    *,
    overrides: Overrides = (),
    seeds: int | Sequence[int] | None = None,
    draws: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    at_once: int | None = None,
    metric: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    sampler: str | Mapping[str, Any] | None = None,
    pruner: str | Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> Rows:
    """Start or continue a sweep, and return the rows of its `results.json`.

    Called from a script without `argv`, it reads the script's command line, and exits as `train -m` does if that fails.

    Args:
        config: An experiment's name, a path or a dict.
        grid: For each dotted key, a list of values or a distribution. A tuple of keys varies them together.
        overrides: Values that all trials share.
        seeds: The number of seeds on which each setting runs, or a list of them.
        draws: The number of draws of the random keys, for each combination of the others.
        slurm: The options of each trial's SLURM job. Without them, the trials run on this machine.
        at_once: The most trials that run at one time.
        metric: What ranks the trials, such as `max:accuracy`.
        folder: The sweep's folder. By default it is in `sweeps/`, and has the name of the script or config.
        sampler: The sampler of Optuna that makes each draw from the results so far, such as `tpe`.
        pruner: The pruner of Optuna that stops trials that are behind, such as `halving`.
        argv: The words to read in place of the script's command line.
    """
    caller = sys._getframe(1).f_globals  # noqa: SLF001 - Python documents it.
    is_script = argv is None and caller.get("__name__") == "__main__" and "__file__" in caller
    name = Path(caller["__file__"]).stem if is_script else name_of(config)
    script = Script(config, name, grid or {}, overrides, seeds, draws, slurm, at_once, metric, folder, sampler, pruner)
    rows: Rows = []

    def run() -> int:
        parser = Parser(
            description=caller.get("__doc__"), epilog=EXAMPLES, formatter_class=argparse.RawTextHelpFormatter
        )
        parser.add_argument("arguments", nargs="*", metavar="key=value", help="overrides, values and SLURM options")
        add_sweep_flags(parser)
        options = parser.parse_intermixed_args(sys.argv[1:] if is_script else argv or [])
        rows[:], code = run_sweep(script, options.arguments, options)
        return code

    if not is_script:
        run()
    elif code := exit_code_of(run):
        sys.exit(code)
    return rows


def name_of(config: Experiment) -> str:
    if isinstance(config, ConfigName):
        return Path(config.name).stem
    return Path(config).stem if isinstance(config, str | os.PathLike) else "sweep"


def run_sweep(script: Script, arguments: Sequence[str], options: argparse.Namespace) -> tuple[Rows, int]:
    """Return the table and the exit code. A trial that is still queued, or no longer in the grid, is no failure."""
    with screen_output(is_main_process=True):
        typed, sampler = parse_arguments(arguments), read_algorithm("sampler", options.sampler or script.sampler)
        grid, seeds, draws = _varied(script, typed, options, draws_all=sampler is not None)
        space = Space(grid, seeds, draws) if sampler else None
        request = _request(script, typed, options, space.probes() if space else expand(grid, seeds, draws))
        if options.cancel:
            watching.cancel(request.folder)
            return [], 0
        controller = SweepController(request)
        starter = Search(controller, space, sampler) if space and sampler else controller
        if options.dry_run:
            starter.dry_run()
            return [], 0
        starter.start()
        table = watching.show(request.folder, until_done=options.wait, records=True)
        if any(outcome.trial.state in states.ACTIVE for outcome in table.outcomes):
            log.info(f"Follow it with: lockstep status {request.folder.root}")
        elif any(outcome.trial.state == "failed" for outcome in table.outcomes):
            log.info("Each trial's output is under output/. --retry-failed starts the failed ones again.")
        own = {outcome.trial.state for outcome in table.outcomes if outcome.trial.name in controller.names}
        lacks_draws = isinstance(starter, Search) and starter.left_out
        return table.records(), int(bool(own - {*states.DONE, *states.ACTIVE} or lacks_draws))


def _request(script: Script, typed: SweepArguments, options: argparse.Namespace, grid: list[Values]) -> Request:
    if (world := read_topology()).world_size > 1:
        raise ConfigError(
            f"{world.source} has started this sweep {world.world_size} times. Start it once, without srun, mpirun or "
            "torchrun: it starts its own workers."
        )
    if script.at_once is not None and (not isinstance(script.at_once, int) or script.at_once < 1):
        raise ConfigError(f"at_once: should be a whole number above zero, not {script.at_once!r}.")
    fixed = [*parse_overrides(script.overrides), *typed.fixed]
    save_dirs = [override.value for override in fixed if override.path == ("env", "save_dir")]
    slurm = {**(script.slurm or {}), **typed.slurm}
    if "extra" in typed.slurm:
        slurm["extra"] = {**(script.slurm or {}).get("extra", {}), **typed.slurm["extra"]}
    asks_for_slurm = script.slurm is not None or bool(typed.slurm)
    # On its own, this process would leave the allocation's other nodes idle.
    in_allocation = options.here or (not asks_for_slurm and not options.local and unused_slurm_nodes() > 0)
    return Request(
        experiment=script.config,
        fixed=fixed,
        grid=grid,
        folder=SweepFolder(str(options.folder or (save_dirs or [script.folder])[-1] or f"sweeps/{script.name}")),
        slurm=SlurmOptions.read(slurm) if in_allocation or (asks_for_slurm and not options.local) else None,
        in_allocation=in_allocation,
        at_once=options.at_once or script.at_once,
        metric=options.metric or script.metric,
        retry_failed=options.retry_failed,
        prefixes={SEED: "++", **typed.prefixes},  # For --seeds, which a Hydra project's tree need not know of.
        pruner=read_algorithm("pruner", options.pruner or script.pruner),
    )


def _varied(
    script: Script, typed: SweepArguments, options: argparse.Namespace, draws_all: bool
) -> tuple[Grid, int | Sequence[int] | None, int | None]:
    """A key on the command line takes the place of the script's values for it."""
    replaced = {key for item in typed.fixed for key in (item.key, ".".join(item.path))} | typed.grid.keys()
    grid = {key: values for key, values in script.grid.items() if key not in replaced} | typed.grid
    for tied in (key for key in grid if isinstance(key, tuple) and key not in typed.grid):
        if clash := replaced & set(tied):
            raise ConfigError(
                f"command line: {clash.pop()}: the script varies {' and '.join(tied)} together. Edit it there."
            )
    is_random = draws_all or any(isinstance(values, Uniform | Choice) for values in grid.values())
    draws = options.draws or (script.draws if is_random or not replaced & script.grid.keys() else None)
    seeds = options.seeds or (None if SEED in replaced else script.seeds)
    return grid, seeds, draws
