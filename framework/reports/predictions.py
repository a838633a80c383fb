"""A run's prediction file, which is written if there is none."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.config.composition.compose import compose
from framework.config.resolved import Config
from framework.config.run_hash import flatten
from framework.config.yaml_file import read_yaml
from framework.errors import ConfigError, DataError, abridge
from framework.launchers.start import start
from framework.public import PUBLIC
from framework.records import fingerprint
from framework.records.evaluation_plan import find_weights
from framework.utils.console import log
from framework.utils.files import RunFolder

_OURS = {f"{package}.{name}" for package in PUBLIC if package != "framework" for name in PUBLIC[package]}
_TORCHS = re.compile(
    r"(torch\.nn|torch\.optim(\.lr_scheduler)?|torchmetrics(\.classification|\.regression)?)\.[A-Z]\w*"
)
_ON_THIS_MACHINE = ["backend=auto", "launcher.nproc_per_node=1", "loggers=null", "training.device=auto"]


def config_for(folder: RunFolder, split: str, trust: bool) -> Config:
    find_weights(folder.root)
    if not trust and (foreign := sorted(set(_foreign_code(read_yaml(folder.config).content)))):
        raise ConfigError(f"The run's config names other code: {abridge(foreign, 3)}. To run that, add --trust.")
    overrides = ["run_type=predict", f"prediction.split={split}", "prediction.format=jsonl", *_ON_THIS_MACHINE]
    return compose(folder.config, overrides).model_copy(update={"quiet": True, "trusts_checkpoints": trust})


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
    """Not one from before the run was extended, or its data edited, nor one of a release that wrote no targets."""
    if fingerprint.changed_since(folder):
        return False
    if not path.exists() or not folder.weights.exists() or path.stat().st_mtime < folder.metrics.stat().st_mtime:
        return False
    return bool(next(read_rows(path), {}).keys() & {"target", "loss", "references"})


def _foreign_code(value: Any, key: str = "") -> Iterator[str]:
    """A saved config is resolved, so an interpolation in it was put there by hand."""
    if isinstance(value, dict | list):
        for name, item in flatten(value).items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _foreign_code(item, str(name))
    elif key.endswith("_target_") and value not in _OURS and not _TORCHS.fullmatch(str(value)):
        yield str(value)
    elif value and (key.split(".")[0] in ("defaults", "hydra") or key.endswith((".user_dir", ".trust"))):
        yield f"{key}={value}"
    elif re.search(r"(?<!\\)(\\\\)*\$\{", str(value)):
        yield key
