"""Starting a run, from the command line or from Python."""

from collections.abc import Mapping
from typing import Any

from framework import launchers
from framework.config.composition.compose import Experiment, compose
from framework.config.composition.overrides import Overrides
from framework.config.resolved import Config
from framework.config.signatures import has_located_foreign_code
from framework.distributed.environment import read_topology
from framework.errors import LockstepError
from framework.factory.components import Components, experiment_scope
from framework.launchers.processes.prefork import ELASTIC_STARTS, PreforkedWorker, preforked_workers
from framework.public import PUBLIC
from framework.run.deadline import limit_exit
from framework.run_folder.result import Result
from framework.utils.activity import doing
from framework.utils.console import log, screen_output
from framework.utils.imports import heavy_imports, import_training_libraries
from framework.utils.library_warnings import warning_once


def train(config: Experiment, overrides: Overrides = ()) -> Result:
    """Do what the command `train` does, and return the result.

    Args:
        config: An experiment's name, a path or a dict. With `None`, the overrides must choose a task, or a dataset and
            a model.
        overrides: A list such as `["optimizer.lr=0.1"]`, or a dict by dotted key.
    """
    return start(compose(config, overrides))


def start(config: Config, preforked: list[PreforkedWorker] | None = None, owns_process: bool = False) -> Result:
    with experiment_scope(config), screen_output(is_main_process=not config.quiet):
        is_first = read_topology().rank == 0
        with screen_output(is_first and not config.quiet), warning_once(is_first), doing("importing the code"):
            for warning in config.warnings:
                log.warning(warning)
            components = Components(config)
        launcher = components["launcher"].build()
        if owns_process and config.settings.run_type == "train" and getattr(launcher, "runs_in_process", False):
            with heavy_imports():  # This process may be a worker, and would else pay for them again when it exits.
                import_training_libraries()
        result: Result = launcher.launch(components.config, components, [] if preforked is None else preforked)
        return result


def start_as_command(config: Config) -> Result:
    """Run in a process of Lockstep's own. Workers are forked from it, unless composing has imported a user's code."""
    count = _prefork_count(config.settings.launcher or {}, config.settings.training.device)
    with preforked_workers(0 if has_located_foreign_code() else count) as preforked:
        try:
            return start(config, preforked, owns_process=True)
        except LockstepError as error:
            if error.failure and read_topology().world_size > 1:
                limit_exit(error.failure)
            raise


def _prefork_count(launcher: Mapping[str, Any], device: str) -> int:
    """Only where the config gives the number, since counting GPUs can start CUDA; and only for a shipped launcher."""
    if read_topology().is_elastic:
        return ELASTIC_STARTS
    package, _, name = str(launcher["_target_"]).rpartition(".")
    workers = launcher.get("nproc_per_node") or (1 if device == "cpu" else None)
    if package != launchers.__name__ or name not in PUBLIC[package] or type(workers) is not int or workers < 1:
        return 0
    return int(getattr(launchers, name).prefork_count(workers))
