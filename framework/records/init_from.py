"""What a run takes over from the run whose weights it starts from, since those weights mean nothing without it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.config.resolved import Config
from framework.config.schema import Checkpoint
from framework.errors import abridge
from framework.utils.console import log
from framework.utils.files import MODEL_FILE, RunFolder, read_json


def inherited_words(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    info = _info_to_inherit(settings, folder)
    names = ("words", "characters", *["table_columns"] * (not settings.init_mapping))
    return {name: info[name] for name in names if name in info}


def inherited_info(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """Where the whole model is taken over."""
    return {} if settings.init_mapping else _info_to_inherit(settings, folder)


def _info_to_inherit(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """Once the run has begun it has it itself, and the other run may be gone."""
    return (_source_info(settings) or read_json(folder.record).get("info") or {}) if settings.init_from else {}


def recorded_decisions(config: Config) -> dict[str, Any] | None:
    """What pretrained checkpoints decided for the weights that this run goes on from. None if it starts afresh."""
    folder, settings = config.folder, config.settings.checkpoint
    record = read_json(folder.record)
    has_begun = folder.weights.exists() or CheckpointStore(folder.checkpoints).newest_first()
    names_other_weights = settings.init_from and settings.init_from != record.get("settings", {}).get(
        "checkpoint.init_from"
    )
    if not (record and has_begun) or (names_other_weights and config.settings.run_type != "train"):
        record = _source_record(settings) if settings.init_from and not settings.init_mapping else {}
    return dict(record.get("pretrained") or {}) if record else None


def warn_of_other_meanings(settings: Checkpoint, info: Mapping[str, Any]) -> None:
    """With another number of classes or words, the weights would not have fitted."""
    if settings.init_mapping:
        return
    theirs, ours = _source_info(settings).get("classes"), info.get("classes")
    if theirs and ours and theirs != ours:
        remedy = f" Order yours in dataset.classes: {abridge(theirs)}." * (set(map(str, theirs)) == set(map(str, ours)))
        log.warning(
            f"checkpoint.init_from was trained on other classes, and its last layer still stands for those.{remedy}"
        )
    if "words" in info and not _source_record(settings):
        log.warning(
            f"checkpoint.init_from has no {MODEL_FILE} beside it, so its embeddings may stand for other words than "
            "this dataset's. Name the whole model/ folder."
        )


def _source_info(settings: Checkpoint) -> dict[str, Any]:
    return _source_record(settings).get("info") or {}


def _source_record(settings: Checkpoint) -> dict[str, Any]:
    source = Path(str(settings.init_from))
    nearby = [source, *source.parents[: 2 if source.parent.name == "checkpoints" else int(source.is_file())]]
    files = (file for folder in nearby for file in (folder / MODEL_FILE, RunFolder(folder).record))
    return next((read_json(file) for file in files if file.is_file()), {})
