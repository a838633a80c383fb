"""A sweep compares its trials, so they must compute alike. The first to settle an `auto` does so for all."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from framework.config.resolved import Config
from framework.utils.files import read_json, write_json

_SHARED = ("training.precision", "training.tf32", "training.compile")


def shared_choice(config: Config, key: str, own: Any) -> Any:
    """What a dotted key's `auto` becomes: the choice of an earlier trial of the sweep, or else this run's `own`."""
    if config.shared_choices is None or key not in _SHARED:
        return own
    file = Path(config.shared_choices)
    with FileLock(file.with_name(f".{file.name}.lock")):
        choices = {key: own} | read_json(file)
        write_json(file, choices)
    return choices[key]
