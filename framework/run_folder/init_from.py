"""What a run takes over from the run whose weights it starts from, since those weights mean nothing without it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.config.resolved import Config
from framework.config.schema import Checkpoint
from framework.errors import SettingError, abridge
from framework.utils.console import log
from framework.utils.files import MODEL_FILE, RunFolder, read_json


def inherited_words(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    info = _info_to_inherit(settings, folder)
    names = ("words", "characters", "is_fine_tuned", *(() if settings.init_mapping else ("table_columns",)))
    return {name: info[name] for name in names if name in info}


def inherited_decoding(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """Return how the other run read its model's scores. The rows that are scored with its weights must not decide."""
    info = inherited_info(settings, folder)
    return {name: info[name] for name in ("whole_words", "allow_no_answer", "max_answer_length") if name in info}


def inherited_info(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """Return the info of the run in `init_from`, if the whole model is taken over."""
    return {} if settings.init_mapping else _info_to_inherit(settings, folder)


def _info_to_inherit(settings: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """Return the other run's info or, if that run is gone, the copy in this run's record."""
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


def inherited_order(settings: Checkpoint, folder: RunFolder, trains: bool) -> list[Any]:
    """The classes that the weights' last layer stands for. A run that has begun keeps the order that it began with."""
    if not settings.init_from or settings.init_mapping:
        return []
    has_begun = folder.weights.exists() or CheckpointStore(folder.checkpoints).newest_first()
    info = read_json(folder.record).get("info") if has_begun and trains else None
    return list((info or _source_info(settings)).get("classes") or ())


def has_other_classes(settings: Checkpoint, info: Mapping[str, Any]) -> bool:
    """Whether the weights of `init_from` stand for other classes than `info` lists, or for another order."""
    return _source_info(settings).get("classes", info.get("classes")) != info.get("classes")


def refuse_other_meanings(settings: Checkpoint, info: Mapping[str, Any], trains: bool) -> None:
    """Weights that fit in their shapes may still stand for other classes, targets or words."""
    if settings.init_mapping:
        return
    source = _source_info(settings)
    tasks = [(own, source.get("tasks", {}).get(task, {})) for task, own in (info.get("tasks") or {}).items()]
    for ours, theirs in [(info, source), *tasks]:
        _refuse_other_outputs(ours.get("classes"), theirs.get("classes"), "classes", "dataset.classes", trains)
        names = ours.get("target_names"), theirs.get("target_names")
        if len(names[0] or ()) > 1:  # One target may be called anything.
            _refuse_other_outputs(*names, "targets", "the dataset's target columns", trains)
    if "words" in info and not _source_record(settings):
        raise SettingError(
            "checkpoint.init_from",
            f"has no {MODEL_FILE} beside it, so its embeddings may stand for other words than this dataset's. Name the "
            "whole model/ folder, or the parts to take in checkpoint.init_mapping.",
        )


def _refuse_other_outputs(own: Any, source: Any, what: str, place: str, trains: bool) -> None:
    ours, theirs = ([str(name).casefold() for name in names or ()] for names in (own, source))
    if not ours or not theirs or ours == theirs:
        return
    if sorted(ours) == sorted(theirs):
        problem = f"has the same {what} in another order. Order yours in {place}: {abridge(source)}."
        raise SettingError("checkpoint.init_from", problem)
    if not trains:
        problem = f"was trained on the {what} {abridge(source)}, and this dataset has {abridge(own)}."
        raise SettingError("checkpoint.init_from", f"{problem} Give {place} the same names, or fine-tune first.")
    log.info(f"checkpoint.init_from was trained on other {what}, so its last layer has to learn these.")


def _source_info(settings: Checkpoint) -> dict[str, Any]:
    return _source_record(settings).get("info") or {}


def _source_record(settings: Checkpoint) -> dict[str, Any]:
    source = Path(str(settings.init_from))
    nearby = [source, *source.parents[: 2 if source.parent.name == "checkpoints" else int(source.is_file())]]
    files = (file for folder in nearby for file in (folder / MODEL_FILE, RunFolder(folder).record))
    return next((read_json(file) for file in files if file.is_file()), {})
