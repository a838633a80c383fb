"""`lockstep sweep`, which is also `train -m`."""

import argparse

from framework.cli.arguments import split_experiment
from framework.sweeps.api import Script, name_of, run_sweep


def run(options: argparse.Namespace) -> int:
    needs_none = options.cancel and options.folder and not options.overrides
    experiment, arguments = (None, []) if needs_none else split_experiment(options)
    return run_sweep(Script(experiment, name_of(experiment)), arguments, options)[1]
