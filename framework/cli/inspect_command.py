"""`lockstep inspect`"""

import argparse

from framework.cli.arguments import split_experiment
from framework.config.composition.compose import compose
from framework.errors import ConfigError
from framework.utils.console import show_warnings
from framework.utils.imports import heavy_imports


def run(options: argparse.Namespace) -> None:
    if options.samples < 1:
        raise ConfigError("--samples must be 1 or more.")
    config = compose(*split_experiment(options))
    show_warnings(config.warnings)
    # One process on the CPU, whatever the job asks for: this is typed on a login node.
    training = config.settings.training.model_copy(update={"device": "cpu"})
    settings = config.settings.model_copy(update={"training": training, "run_type": "train"})
    config = config.model_copy(update={"settings": settings, "inspects": options.samples})

    with heavy_imports():
        from framework.distributed.topology import Topology
        from framework.factory.components import Components, experiment_scope
        from framework.run.worker import run_worker

    with experiment_scope(config):
        run_worker(config, Components(config), Topology(), None)
