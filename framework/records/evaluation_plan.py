"""What an evaluation reads, and where it writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.store import MANIFEST, CheckpointStore, damage, update_of
from framework.config import projects, run_hash
from framework.config.resolved import Config
from framework.errors import ConfigError, DataError, abridge
from framework.records.resume import data_paths
from framework.utils.console import log
from framework.utils.files import RunFolder, read_json


@dataclass(frozen=True)
class EvaluationPlan:
    source: str  # A run folder, a checkpoint or a weights file.
    output: str
    info: dict[str, Any] | None  # What the dataset told the model when it was trained.


def plan_evaluation(config: Config) -> EvaluationPlan:
    folder, settings = config.folder, config.settings
    record, hashed_settings = read_json(folder.record), run_hash.hashed_settings(settings)
    changed = run_hash.differences(record.get("settings", {}), hashed_settings)
    other_weights = settings.checkpoint.init_from if "checkpoint.init_from" in changed else None
    if not other_weights and not record:
        raise ConfigError(
            f"run_type={settings.run_type}: there is no run in {folder.root}.\n"
            "Name the run with config=RUN/config.yaml, or its weights with checkpoint.init_from."
        )
    source = Path(other_weights) if other_weights else folder.root
    weights = find_weights(source)
    changed_files = projects.changed_code(record.get("code", {}), config.user_projects)
    if changed_files:
        log.warning(f"The code has changed since the run was trained: {abridge(changed_files)}.")
    if weights == folder.weights and not changed and not changed_files and record["paths"] == data_paths(config):
        output = folder.root
    else:
        code = projects.code_in_use(config.user_projects) if changed_files else {}
        output = (
            folder.evaluations
            / f"{settings.run_type}-{run_hash.digest([hashed_settings, weights.name, code, data_paths(config)])}"
        )
    return EvaluationPlan(str(source), str(output), record.get("info"))


def find_weights(source: Path) -> Path:
    """The weights that a path stands for: a .safetensors file or a checkpoint folder.

    A run folder stands for its exported model or, until it has finished, its best or else newest checkpoint.
    """
    run = RunFolder(source.parent if source.name == "config.yaml" else source)
    store = CheckpointStore(run.checkpoints)
    if read_json(run.status).get("state") != "finished" and (newest := store.newest_whole()):
        best = read_json(newest / MANIFEST).get("best_update")
        return (best != update_of(newest) and store.at(best)) or newest
    for candidate in (run.weights, source / run.weights.name, source):
        if candidate.suffix == ".safetensors" and candidate.is_file():
            return candidate
    if (source / MANIFEST).is_file():
        if problem := damage(source):
            raise DataError(f"The checkpoint {source} is damaged: {problem}. Copy it again, or name another.")
        return source
    if run.record.exists():
        raise ConfigError(f"{run.root} has no checkpoint yet. Train it first.")
    raise ConfigError(f"checkpoint.init_from: {source} is not a run folder, a checkpoint or a .safetensors file.")
