"""What `train` does with a run that has finished already."""

import math

from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.distributed.environment import read_topology
from framework.errors import ConfigError, abridge
from framework.run.job import announce
from framework.run_folder import fingerprint
from framework.run_folder.result import Result
from framework.training.trackers.tracked_run import TrackedRun
from framework.utils.console import log
from framework.utils.files import read_json

_TRACKERS = {"framework.training.MLflow": "mlflow", "framework.training.WandB": "wandb"}


def show_finished(config: Config) -> Result:
    settings, update = config.settings.training, read_json(config.folder.status)["update"]
    by_updates = settings.max_epochs is None or update >= (settings.max_updates or math.inf)
    limit = "training.max_updates" if by_updates else "training.max_epochs"
    if changes := fingerprint.changed_since(config.folder):
        problem = f"The data has changed since this run finished: {abridge(changes, 3)}."
        if config.settings.checkpoint.resume != "force":
            raise ConfigError(
                f"{problem}\ncheckpoint.resume=false trains anew, and checkpoint.resume=force shows the old result."
            )
        log.warning(f"{problem} The results below are of the old data.")
    if read_topology().rank == 0:
        _complete_trackers(config)
    log.info(f"This run has finished. To extend it: train config={config.folder.config} {limit}=N")
    return announce(read_json(config.folder.result), config.folder)


def _complete_trackers(config: Config) -> None:
    """One that was down, or is new to the command."""
    for key, spec in config.settings.loggers.items():
        name = _TRACKERS.get((spec or {}).get("_target_", ""))
        if spec and name and not TrackedRun(config.folder, name).complete.exists():
            log.info(f"Sending the run to {name}.")
            Component(f"loggers.{key}", spec, config.error).build({"save_dir": config.folder.root}).close()
