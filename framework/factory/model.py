"""The model with its losses."""

from contextlib import nullcontext

import torch
from torch import nn

from framework.config.instantiate import Component
from framework.config.schema import Training
from framework.config.specs import Specs
from framework.distributed.backends.base import World
from framework.errors import SettingError, abridge
from framework.factory.components import Components
from framework.factory.datasets import Data, run_first
from framework.step.train_module import TrainModule
from framework.targets.decoding import info_of
from framework.utils.seeding import key, seed_all


def build_train_module(
    components: Components, data: Data, settings: Training, world: World, specs: Specs | None = None
) -> TrainModule:
    """One rank builds first, so that pretrained weights are downloaded once and the others find them cached."""
    built: list[TrainModule] = []
    _refuse_unlike_tasks(components["model"], data)

    def build() -> None:
        seed_all(key(settings.seed, "model"), world.device)
        with torch.device("meta") if settings.meta_init else nullcontext():
            model = components["model"].build(data.info, specs)
        if not isinstance(model, nn.Module):
            raise SettingError("model._target_", f"gave a {type(model).__name__}, which is no torch.nn.Module.")
        losses = components.group("losses")
        weights = {name: float(loss.options.get("weight", 1.0)) for name, loss in losses.items()}
        tasks = {name: data.task_of(loss) for name, loss in losses.items()}
        modules = {name: loss.build(info_of(data.info, tasks[name])) for name, loss in losses.items()}
        built.append(TrainModule(model, modules, weights, settings.precision, tasks).train())

    run_first("build the model", build, world)
    if not built:
        with world.coordinator.no_timeout():
            build()
    return built[0]


def refuse_untrained_tasks(train_module: TrainModule, data: Data) -> None:
    for task in data.keys["train"]:
        if not train_module.losses_for(task):
            raise SettingError("losses", f"none is for the task '{task}'. Add one with for_task: {task}.")


def _refuse_unlike_tasks(model: Component, data: Data) -> None:
    """A mixture tells the model only what its tasks have alike."""
    for part in model.with_nested():
        for name in part.lacking(data.info):
            if values := [f"{task} has {own[name]}" for task, own in data.info.get("tasks", {}).items() if name in own]:
                key = f"{part.key}.{name}"
                remedy = f"Process the tasks' inputs alike or, if the model can take them all, set {key}=..."
                raise SettingError(key, f"the tasks differ in it: {abridge(values)}.\n{remedy}")
