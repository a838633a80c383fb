"""The model of a baseline: pretrained throughout, and with outputs that stand for the dataset's classes."""

import torch
from torch import nn

from framework.config.run_hash import flatten
from framework.distributed.backends.base import World
from framework.errors import ConfigError, SettingError, abridge
from framework.factory.datasets import Data
from framework.factory.model import build_train_module
from framework.models.pretrained.sources import source_of
from framework.models.pretrained.stored_weights import stored_weight
from framework.run.job import Job
from framework.run_folder.baseline import FOR_A_RUN, no_run_in
from framework.step.train_module import TrainModule
from framework.targets.classes import rows_among
from framework.utils.console import log


def build_baseline(job: Job, data: Data, world: World) -> TrainModule:
    """All ranks call this together."""
    job.components.lora = None  # New adapters change no output.
    train_module = build_train_module(job.components, data, job.config.settings.training, world)
    untrained = _untrained_weights(job, train_module.model, data, world)
    _refuse_unmatched_classes(job, train_module.model, data, is_head_loaded=not untrained)
    if untrained:
        raise ConfigError(
            f"{no_run_in(job.config)}, and the model has untrained weights, so its scores would be chance: "
            f"{abridge(untrained, 3)}.\n{FOR_A_RUN}\nA baseline needs a model that was trained for this task."
        )
    model = job.components["model"]
    log.info(f"Baseline: {model.argument('name') or model.path} as it is, with no weights of any run.")
    return train_module


def _untrained_weights(job: Job, model: nn.Module, data: Data, world: World) -> list[str]:
    """Lockstep notes what it loads. Other code may load in any way, so the model is built again with another seed."""
    unknown = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and not source_of(weight) and not stored_weight(weight)
    }
    settings = job.config.settings.training
    if not unknown or "model" in data.pretrained or settings.meta_init:
        return list(unknown)
    reseeded = settings.model_copy(update={"seed": settings.seed + 1})
    again = dict(build_train_module(job.components, data, reseeded, world).model.named_parameters())
    return [name for name, weight in unknown.items() if not weight.any() or not torch.equal(weight, again[name])]


def _refuse_unmatched_classes(job: Job, model: nn.Module, data: Data, is_head_loaded: bool) -> None:
    """A class is matched with an output by its name or its number, or by its place in `dataset.classes`."""
    checkpoint, ours = data.pretrained.get("model"), data.info.get("classes")
    if not checkpoint or not ours:
        return
    theirs = checkpoint["needs"].get("classes", {}).get("order", [])
    has_head = any(isinstance(layer, nn.Linear) and layer.out_features == len(ours) for layer in model.modules())
    is_listed = flatten(job.config.settings.dataset or {}).get("classes")
    is_matched = is_listed or rows_among(theirs, ours) or rows_among(range(len(ours)), ours)
    if theirs and (len(theirs) != len(ours) or not is_matched):
        problem = f"{checkpoint['name']} has the {len(theirs)} classes {abridge(theirs)}"
    elif has_head and is_head_loaded and not is_matched:
        problem = f"{checkpoint['name']} does not name its classes"
    else:
        return
    raise SettingError(
        "dataset.classes",
        f"{problem}, and the dataset has {abridge(ours)}.\nFor a baseline, list your name for each of its outputs "
        f"here, in their order. Or, since there is no run in {job.config.folder.root}: {FOR_A_RUN}",
    )
