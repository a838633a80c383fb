"""The weights that a run starts from: those of `checkpoint.init_from`, which a `Reference` needs at every start."""

from pathlib import Path

from torch import nn

from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.weights import load_weights
from framework.config import run_hash
from framework.config.schema import Checkpoint
from framework.distributed.backends.base import Backend
from framework.errors import ConfigError, SettingError
from framework.models.reference import Reference
from framework.run.job import Job
from framework.run_folder import fingerprint
from framework.run_folder.evaluation_plan import find_weights
from framework.step.train_module import TrainModule
from framework.utils.activity import doing
from framework.utils.files import RunFolder, read_json


def load_starting_weights(job: Job, model: nn.Module, settings: Checkpoint) -> str:
    """Load `settings.init_from`, and return the path of its weights. All ranks call this together."""
    source = Path(str(settings.init_from))
    weights: str = job.coordinator.on_rank_zero("find weights", lambda: str(find_weights(source)))
    mapping = {name: str(to or "") for name, to in run_hash.flatten(settings.init_mapping).items()}
    load_weights(model, Path(weights), mapping)
    return weights


@doing("keeping the reference model")
def keep_reference(job: Job, train_module: TrainModule, backend: Backend, evaluated: str | None = None) -> None:
    """All ranks call this once the model is on its device, and before it gets any trained weights.

    `evaluated` names weights that are scored in place of the run's own. Their reference is the start of their run.
    """
    if not (references := [module for module in train_module.modules() if isinstance(module, Reference)]):
        return
    folder, settings = job.config.folder, job.config.settings.checkpoint
    if evaluated:
        folder, settings = _run_of(Path(evaluated), settings)
    if settings.init_from:
        job.coordinator.on_rank_zero("starting weights", lambda: _refuse_other_start(folder, settings))
        load_starting_weights(job, train_module.model, settings)
    for reference in references:
        reference.keep(train_module.model, not settings.init_from, backend.shards_passes)


def _run_of(weights: Path, settings: Checkpoint) -> tuple[RunFolder, Checkpoint]:
    """Return the folder that holds the weights, and what it started from. Weights outside a run have no start."""
    folders = [RunFolder(path) for path in (weights, *weights.parents[:2])]
    folder = next((own for own in folders if own.record.is_file()), folders[0])
    saved, prefix = read_json(folder.record).get("settings", {}), "checkpoint.init_mapping."
    mapping = {key.removeprefix(prefix): to for key, to in saved.items() if key.startswith(prefix)}
    return folder, settings.model_copy(update={"init_from": saved.get("checkpoint.init_from"), "init_mapping": mapping})


def _refuse_other_start(folder: RunFolder, settings: Checkpoint) -> None:
    """A run that has begun would otherwise be compared with another model from here on."""
    earlier = [start["init_from"] for start in read_json(folder.record).get("starts", []) if "init_from" in start]
    if not earlier or not (folder.weights.exists() or CheckpointStore(folder.checkpoints).newest_first()):
        return
    needed = "The weights that this run started from are its reference model, which no checkpoint holds."
    try:
        weights = find_weights(Path(str(settings.init_from)))
    except ConfigError:
        raise SettingError("checkpoint.init_from", f"{settings.init_from} is gone. {needed} Restore it.") from None
    if fingerprint.checksum(str(weights)) != earlier[-1] and settings.resume != "force":
        remedy = "Restore them, or start over from the new ones with checkpoint.resume=false."
        raise SettingError("checkpoint.init_from", f"{weights} has changed. {needed} {remedy}")
