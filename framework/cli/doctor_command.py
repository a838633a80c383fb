"""`lockstep doctor`"""

import argparse
from contextlib import suppress

from framework.cli.arguments import split_experiment
from framework.config.composition.compose import compose
from framework.distributed.environment import read_topology
from framework.utils.imports import heavy_imports

_PATIENCE = 30  # Seconds, for a rank to start or to answer.
_SOURCES = {
    "none": "Lockstep, on this machine",
    "mpi": "the variables of MPI",
    "slurm": "the variables of a SLURM step",
    "kubernetes": "the variables PET_*, of a Kubernetes operator",
    "environment": "the variables RANK and WORLD_SIZE",
}


def run(options: argparse.Namespace) -> None:
    config = compose(*split_experiment(options, fallback=["digits", "env.save_dir=runs/doctor"]))
    limits = config.settings.distributed.model_copy(update={"timeout": _PATIENCE, "heartbeat_timeout": _PATIENCE})
    settings = config.settings.model_copy(update={"distributed": limits, "run_type": "train"})
    config = config.model_copy(update={"settings": settings, "diagnoses": True})
    outer, launcher = read_topology(), (settings.launcher or {})["_target_"]
    if outer.rank == 0:
        source = _SOURCES.get(outer.source, outer.source) if launcher.endswith(".Local") else launcher
        print(f"Ranks come from {source}.", flush=True)

    with heavy_imports():
        from framework.launchers.start import start, start_as_command

    absent = [folder for folder in (config.folder.live, *config.folder.live.parents) if not folder.exists()]
    try:
        (start_as_command if options.owns_process else start)(config)
    finally:
        for folder in absent:
            with suppress(OSError):
                folder.rmdir()
