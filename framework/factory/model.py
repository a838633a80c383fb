"""The model with its losses and its update rule."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import nn

from framework.config.instantiate import Component
from framework.config.schema import Training
from framework.config.specs import Specs
from framework.distributed.backends.base import World
from framework.errors import SettingError, abridge
from framework.factory.checks.targets import refuse_real_targets
from framework.factory.components import Components
from framework.factory.datasets import Data, run_first
from framework.factory.pretrained import arguments_of
from framework.factory.starting_rate import new_parameters
from framework.factory.surgery.layers import refuse_unregistered, set_to_train, size_lazy_layers
from framework.factory.surgery.meta_init import building_on_meta
from framework.factory.tasks import check_tasks
from framework.losses.contrastive import Contrastive, SigLIP
from framework.losses.tensor_loss import TensorLoss, is_torch_loss
from framework.models.lora.adapters import add_configured_lora, describe_adapters
from framework.models.reference import remove_dropout
from framework.models.transformers_model import TransformersModel
from framework.step.train_module import TrainModule
from framework.targets.kinds import info_of
from framework.targets.scaling import scale_scores
from framework.utils.activity import doing
from framework.utils.seeding import key, seed_all

_OF_PAIR_LOSSES = {"temperature", "logit_bias"}


@doing("building the model")
def build_train_module(
    components: Components, data: Data, settings: Training, world: World, specs: Specs | None = None
) -> TrainModule:
    """One rank builds first, so that pretrained weights are downloaded once and the others find them cached."""
    built: list[TrainModule] = []
    specs = specs or Specs()
    losses, integration = components.group("losses"), data.integration
    weights = {name: float(loss.options.get("weight", 1.0)) for name, loss in losses.items()}
    tasks = {name: data.task_of(loss) for name, loss in losses.items()}
    _refuse_unlike_tasks(components["model"], data)
    for name, loss in losses.items():
        refuse_real_targets(loss, info_of(data.info, tasks[name]))

    def build() -> None:
        seed_all(key(settings.seed, "model"), world.device)
        with building_on_meta() if settings.meta_init else nullcontext():
            arguments = arguments_of(data.pretrained)
            model = integration.model(lambda: components["model"].build(data.info, specs, arguments), specs)
        if not isinstance(model, nn.Module):
            raise SettingError("model._target_", f"gave a {type(model).__name__}, which is no torch.nn.Module.")
        if isinstance(model, TransformersModel) and "model" in data.pretrained:
            for name, value in model.loss_arguments.items():
                data.pretrained["model"].setdefault(name, value)
        told = getattr(model, "loss_info", {})  # A model may fill in arguments of its losses, as a dataset does.
        infos = {name: {**info_of(data.info, tasks[name]), **told} for name in losses}
        modules = {name: _build_loss(loss, infos[name], data) for name, loss in losses.items()}
        scale_scores(model, data.info)
        adapters = {}
        if components.lora is not None:
            seed_all(key(settings.seed, "lora"), world.device)
            adapters = describe_adapters(add_configured_lora(model, specs), model, specs)
        rule = integration.rule
        if "update_rule" in components:
            seed_all(key(settings.seed, "rule"), world.device)
            rule = _build_rule(components["update_rule"], data.info)
        modules, all_weights = modules | integration.losses, weights | dict.fromkeys(integration.losses, 1.0)
        train_module = TrainModule(model, modules, all_weights, settings.precision, tasks, rule)
        train_module.adapters = adapters
        train_module.head_parameters = [] if adapters else new_parameters(model)  # A backend may replace them.
        if not integration.keeps_modes:
            set_to_train(model)  # A rule's modules keep their modes: one may be a teacher.
        if getattr(rule, "without_dropout", False):
            remove_dropout(model)
        refuse_unregistered(model, "model")
        for name, module in modules.items():
            refuse_unregistered(module, f"losses.{name}")
        train_module.losses.train()
        size_lazy_layers(train_module, next(iter(data.first_batches.values())).values(), settings.seed)
        check_tasks(train_module, data, has_weights=not settings.meta_init)
        built.append(train_module)

    run_first("build the model", build, world)
    if not built:
        with world.coordinator.no_timeout():
            build()
    return built[0]


def refuse_untrained_tasks(train_module: TrainModule, data: Data) -> None:
    for task in data.keys["train"]:
        if not train_module.losses_for(task):
            raise SettingError("losses", f"none is for the task '{task}'. Add one with for_task: {task}.")


def _build_loss(entry: Component, info: Mapping[str, Any], data: Data) -> nn.Module:
    decided = data.pretrained.get("model", {}) if entry.target in (Contrastive, SigLIP) else {}
    loss: nn.Module = entry.build({**info, **{name: decided[name] for name in decided.keys() & _OF_PAIR_LOSSES}})
    if not is_torch_loss(loss):
        return loss
    try:
        return TensorLoss(loss, **{name: value for name, value in entry.options.items() if name.endswith("_key")})
    except ValueError as error:
        raise SettingError(f"{entry.key}.reduction", str(error)) from None


def _build_rule(entry: Component, info: Mapping[str, Any]) -> Any:
    rule = entry.build(info)
    held = [
        name for name, value in getattr(rule, "__dict__", {}).items() if isinstance(value, nn.Module | nn.Parameter)
    ]
    if held and not isinstance(rule, nn.Module):
        message = f"holds '{held[0]}', which would be neither moved to the device nor saved."
        raise SettingError("update_rule._target_", f"{entry.path} {message} Make the rule a torch.nn.Module.")
    return rule


def _refuse_unlike_tasks(model: Component, data: Data) -> None:
    """A mixture tells the model only what its tasks have alike."""
    for part in model.with_nested():
        for name in part.lacking(data.info):
            if values := [f"{task} has {own[name]}" for task, own in data.info.get("tasks", {}).items() if name in own]:
                key = f"{part.key}.{name}"
                remedy = f"Process the tasks' inputs alike or, if the model can take them all, set {key}=..."
                raise SettingError(key, f"the tasks differ in it: {abridge(values)}.\n{remedy}")
