"""A run's prediction file, which is written if there is none."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.config.composition.compose import compose
from framework.config.resolved import Config
from framework.errors import DataError
from framework.launchers.start import start
from framework.reports.trust import harmless_config
from framework.run_folder import fingerprint
from framework.run_folder.evaluation_plan import find_weights
from framework.utils.console import log
from framework.utils.files import RunFolder

_ON_THIS_MACHINE = ["backend=auto", "launcher.nproc_per_node=1", "loggers=null", "training.device=auto"]


def config_for(folder: RunFolder, split: str, trust: bool) -> Config:
    find_weights(folder.root)
    overrides = ["run_type=predict", f"prediction.split={split}", "prediction.format=jsonl"]
    if trust:
        config = compose(folder.config, [*overrides, *_ON_THIS_MACHINE])
    else:
        config = harmless_config(folder, [*overrides, "launcher.nproc_per_node=1", "loggers=null"])
    return config.model_copy(update={"quiet": True, "trusts_checkpoints": trust})


def predictions_file(config: Config) -> Path:
    folder, name = config.folder, f"{config.settings.prediction.split}.jsonl"
    if _is_current(path := folder.predictions / name, folder):
        return path
    log.info(f"Predicting the {config.settings.prediction.split} split.")
    return RunFolder(start(config).save_dir).predictions / name


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield json.loads(line)
            except ValueError:
                raise DataError(f"{path}, line {number}, is damaged. Remove the file, to have it made anew.") from None


def _is_current(path: Path, folder: RunFolder) -> bool:
    """A file is stale if it has scores without their targets, or if the run was extended or its data edited since."""
    if fingerprint.changed_since(folder):
        return False
    if not path.exists() or not folder.weights.exists() or path.stat().st_mtime < folder.metrics.stat().st_mtime:
        return False
    columns = next(read_rows(path), {}).keys()
    return bool(columns) and ("scores" not in columns or bool(columns & {"target", "loss"}))
