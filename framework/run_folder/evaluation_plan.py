"""What an evaluation reads, and where it writes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.store import MANIFEST, CheckpointStore, damage, update_of
from framework.config import projects, recorded, run_hash
from framework.config.resolved import Config
from framework.errors import ConfigError, DataError, abridge
from framework.run_folder import fingerprint
from framework.run_folder.baseline import FOR_A_BASELINE, refuse_missed_run
from framework.run_folder.resume import data_paths
from framework.utils.console import log
from framework.utils.files import RunFolder, read_json

_DIVIDING = ("val_fraction", "test_fraction", ".folds", ".fold", ".split_by")
_RULES = "dataset.splits."
_SOURCES = (".root", ".train", ".val", ".test")
_CUT_ANEW = "A split that is held out by a fraction is cut anew, and may hold samples that were trained on."


@dataclass(frozen=True)
class EvaluationPlan:
    source: str | None  # A run folder, a checkpoint or a weights file. None for a baseline.
    output: str
    info: dict[str, Any] | None  # What the dataset told the model when it was trained.
    is_own: bool  # Whether the weights are the run's own, and not those of `checkpoint.init_from`.


def plan_evaluation(config: Config) -> EvaluationPlan:
    folder, settings = config.folder, config.settings
    record, hashed_settings = recorded.read_record(folder), run_hash.hashed_settings(config.masked_settings)
    changed = recorded.differences(record, config)
    other_weights = settings.checkpoint.init_from if "checkpoint.init_from" in changed else None
    if settings.checkpoint.baseline or not (other_weights or record):
        return _plan_baseline(config)
    source = Path(other_weights) if other_weights else folder.root
    weights = find_weights(source)
    changed_files = projects.changed_code(record.get("code", {}), config.user_projects)
    if changed_files:
        log.warning(f"The code has changed since the run was trained: {abridge(changed_files)}.")
    new_data = fingerprint.changed_since(folder)
    if new_data:
        _check_new_data(config, f"The data has changed since the run was trained: {abridge(new_data, 3)}.")
    if record and not other_weights:
        _check_division(config, list(changed))
    is_as_trained = not (changed or changed_files or new_data) and record.get("paths") == data_paths(config)
    if weights == folder.weights and is_as_trained:
        output = folder.root
    else:
        code = projects.code_in_use(config.user_projects) if changed_files else {}
        about = [hashed_settings, weights.name, code, data_paths(config), *new_data.values()]
        output = folder.evaluations / f"{settings.run_type}-{run_hash.digest(about)}"
    _refuse_read_only(folder, weights)
    return EvaluationPlan(str(source), str(output), record.get("info"), is_own=not other_weights)


def _plan_baseline(config: Config) -> EvaluationPlan:
    """It writes where a run does not, so the same command can go on to train in the folder."""
    settings = config.settings
    if not settings.checkpoint.baseline:
        refuse_missed_run(config)
    about = [run_hash.hashed_settings(config.masked_settings), data_paths(config)]
    output = config.folder.baselines / f"{settings.run_type}-{run_hash.digest(about)}"
    return EvaluationPlan(settings.checkpoint.init_from, str(output), None, is_own=False)


def _check_new_data(config: Config, problem: str) -> None:
    settings = config.settings
    if settings.run_type == "predict" or not _is_held_out_by_fraction(config, settings.run_type):
        log.warning(problem)
    elif settings.checkpoint.resume == "force":
        log.warning(f"{problem} {_CUT_ANEW}")
    else:
        raise ConfigError(
            f"{problem} {_CUT_ANEW}\nRestore the data, name the samples to score in dataset.{settings.run_type}, "
            "or set checkpoint.resume=force to score the new cut regardless."
        )


def _is_held_out_by_fraction(config: Config, split: str) -> bool:
    """Return whether the dataset, or any dataset of a mixture, cuts this split from its training data."""
    values = {key: value for key, value in config.values_by_key().items() if key.startswith("dataset.")}
    cuts = (f"{split}_fraction", "folds") if split == "val" else (f"{split}_fraction",)
    owners = [key.rpartition(".")[0] for key, value in values.items() if value and key.rpartition(".")[2] in cuts]
    named = {key for key, value in values.items() if value is not None}
    return any(named.isdisjoint([f"{owner}.{split}", f"{owner}.splits.{split}"]) for owner in owners)


def _check_division(config: Config, changed: list[str]) -> None:
    """The same data, divided otherwise, puts training samples into `val` and `test`."""
    settings = config.settings
    if not (dividing := [key for key in changed if key.endswith(_DIVIDING) or key.startswith(_RULES)]):
        return
    problem = f"The run was trained with another {abridge(dividing)}. {_CUT_ANEW}"
    has_other_data = any(key.startswith("dataset.") and key.endswith(_SOURCES) for key in changed)
    if settings.run_type == "predict" or has_other_data or settings.checkpoint.resume == "force":
        log.warning(problem)
    else:
        raise ConfigError(f"{problem}\nLeave it as it was, or set checkpoint.resume=force to score them regardless.")


def _refuse_read_only(folder: RunFolder, weights: Path) -> None:
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.root).close()
    except OSError as error:
        raise ConfigError(
            f"An evaluation writes into {folder.root}, which cannot be written: {error.strerror}.\n"
            f"Evaluate into a folder of your own, with env.save_dir=FOLDER checkpoint.init_from={weights}"
        ) from None


def find_weights(source: Path) -> Path:
    """The weights that a path stands for: a .safetensors file or a checkpoint folder.

    A run folder stands for its exported model or, until it has finished, its best or else newest checkpoint.
    """
    run = RunFolder(source.parent if source.name == "config.yaml" else source)
    exported = [path for path in (source / run.weights.name, run.weights) if path.is_file()]
    is_unfinished = read_json(run.status).get("state") != "finished" and exported[:1] != [source / run.weights.name]
    store = CheckpointStore(run.checkpoints)
    if (is_unfinished or not exported) and (newest := store.newest_whole()):
        best = read_json(newest / MANIFEST).get("best_update")
        return (best != update_of(newest) and store.at(best)) or newest
    if exported or (source.suffix in (".safetensors", ".ckpt") and source.is_file()):
        return [*exported, source][0]
    if (source / MANIFEST).is_file():
        if problem := damage(source):
            raise DataError(f"The checkpoint {source} is damaged: {problem}. Copy it again, or name another.")
        return source
    if read_json(run.status).get("state") == "finished":
        raise ConfigError(f"{run.root} has finished, but its model/ and checkpoints/ are gone. Restore either.")
    if run.record.exists():
        raise ConfigError(f"{run.root} has no checkpoint yet. Train it first.\n{FOR_A_BASELINE}")
    if not source.exists():
        problem = f"there is no {source}."
    elif source.suffix in (".pt", ".pth", ".bin"):
        problem = (
            f"{source} is a pickle, which could run code. Load it in the model's constructor, or convert it with "
            "safetensors.torch.save_file."
        )
    else:
        problem = f"{source} is not a run folder, a checkpoint or a .safetensors file."
    raise ConfigError(f"checkpoint.init_from: {problem}", problem=problem)
