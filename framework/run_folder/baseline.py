"""Whether an evaluation with no run in its folder asks for a baseline, or has missed the run that it means."""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from framework.checkpoint.store import MANIFEST
from framework.config import recorded
from framework.config.resolved import Config
from framework.errors import ConfigError, DataError, abridge
from framework.utils.files import MODEL_FILE, SWEEP_FILE, RunFolder

FOR_A_RUN = "Name the run with config=RUN/config.yaml, or its weights with checkpoint.init_from."
FOR_A_BASELINE = "To score the model as it is before any training, add checkpoint.baseline=true."
_DEFAULT_NAME = re.compile(r".*-[0-9a-f]{8}")
_LIKE_A_TYPO = 0.75  # As "mien" is to "mine".


def no_run_in(config: Config) -> str:
    return f"run_type={config.settings.run_type}: there is no run in {config.folder.root}"


def refuse_missed_run(config: Config) -> None:
    """A baseline's scores could pass for those of the run, so any sign that a run is meant ends the command."""
    folder = config.folder
    marks = [folder.root / name for name in (MODEL_FILE, SWEEP_FILE, MANIFEST)]
    remains = [path for path in (*folder.contents(), *marks) if path.exists()]
    if names := [path.name for path in remains if path not in (folder.logs, folder.evaluations)]:
        sign = f"it holds {abridge(names, 3)}"
    elif "format_version" in config.origins:
        sign = "the config is a copy of one that a run saved"
    elif runs := list(_runs_that_may_be_meant(config)):
        sign = f"you may mean {abridge(runs, 3)}"
    else:
        return
    raise ConfigError(f"{no_run_in(config)}, but {sign}.\n{FOR_A_RUN}\n{FOR_A_BASELINE}")


def _runs_that_may_be_meant(config: Config) -> Iterator[Path]:
    root, record_name = config.folder.root, config.folder.record.name
    yield from sorted(path.parent for path in root.glob(f"*/{record_name}"))
    for path in sorted(root.parent.glob(f"*/{record_name}")):
        with suppress(DataError, OSError):  # A damaged run is no concern of this command.
            if _may_be_meant(RunFolder(path.parent), config):
                yield path.parent


def _may_be_meant(run: RunFolder, config: Config) -> bool:
    """A folder that the user named may be mistyped. For one that the settings named, a setting may be forgotten."""
    ours, theirs = config.folder.root.name, run.root.name
    if not _DEFAULT_NAME.fullmatch(ours):
        return SequenceMatcher(None, ours, theirs).ratio() >= _LIKE_A_TYPO
    changed = recorded.differences(recorded.read_record(run), config)
    has_other_model = any(key.startswith("model.") and key.endswith((".name", "._target_")) for key in changed)
    # A run that the user named has lost its experiment's name, so only its model tells of it.
    is_other_experiment = _DEFAULT_NAME.fullmatch(theirs) and theirs.rpartition("-")[0] != ours.rpartition("-")[0]
    return not has_other_model and not is_other_experiment
