"""The model with its losses, on a backend; and the evaluator that scores it."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.specs import Specs
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend, World
from framework.distributed.sync_batchnorm import BATCH_NORMS, synchronise_batch_norms
from framework.errors import ConfigError, abridge, suggest
from framework.evaluation.evaluator import Evaluator
from framework.factory.components import Components
from framework.factory.datasets import Data, build_loader, run_first
from framework.factory.meta_init import Materialiser
from framework.factory.speed import use_channels_last, wants_channels_last
from framework.losses.contrastive import AllGather, Contrastive
from framework.metrics.adapter import MetricAdapter
from framework.step.train_module import TrainModule
from framework.targets.decoding import info_of
from framework.utils.console import log
from framework.utils.seeding import key, seed_all


def configure_torch(config: Config, world: World) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), world.placement.cores))
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    if config.settings.training.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False


def build_train_module(
    components: Components, data: Data, config: Config, world: World, specs: Specs | None = None
) -> TrainModule:
    """One rank builds first, so that pretrained weights are downloaded once and the others find them cached."""
    settings = config.settings.training
    built: list[TrainModule] = []
    _refuse_unlike_tasks(components["model"], data, config)

    def build() -> None:
        seed_all(key(settings.seed, "model"), world.device)
        with torch.device("meta") if settings.meta_init else nullcontext():
            model = components["model"].build(data.info, specs)
        if not isinstance(model, nn.Module):
            raise config.error("model._target_", f"gave a {type(model).__name__}, which is no torch.nn.Module.")
        losses = components.group("losses")
        weights = {name: float(loss.options.get("weight", 1.0)) for name, loss in losses.items()}
        tasks = {name: _task_of(loss, data, config) for name, loss in losses.items()}
        modules = {name: loss.build(info_of(data.info, tasks[name])) for name, loss in losses.items()}
        built.append(TrainModule(model, modules, weights, settings.precision, tasks).train())

    run_first("build the model", build, config, world)
    if not built:
        with world.coordinator.no_timeout():
            build()
    for task in data.keys.get("train", {}):
        if not built[0].losses_for(task) and config.settings.run_type == "train":
            raise config.error("losses", f"none is for the task '{task}'. Add one with for_task: {task}.")
    return built[0]


def _refuse_unlike_tasks(model: Component, data: Data, config: Config) -> None:
    """A mixture tells the model only what its tasks have alike."""
    for part in model.with_nested():
        for name in part.lacking(data.info):
            if values := [f"{task} has {own[name]}" for task, own in data.info.get("tasks", {}).items() if name in own]:
                key = f"{part.key}.{name}"
                remedy = f"Process the tasks' inputs alike or, if the model can take them all, set {key}=..."
                raise config.error(key, f"the tasks differ in it: {abridge(values)}.\n{remedy}")


def _task_of(part: Component, data: Data, config: Config) -> str | None:
    task, known = part.options.get("for_task"), data.info.get("tasks", {})
    if task is not None and task not in known:
        raise config.error(f"{part.key}.for_task", f"the dataset has no task '{task}'. {suggest(task, known)}")
    return None if task is None else str(task)


def _connect_ranks(train_module: TrainModule, backend: Backend, config: Config) -> None:
    """Give the parts that work on the whole batch their way to the other ranks."""
    settings, coordinator, run_type = config.settings.training, backend.world.coordinator, config.settings.run_type
    micro_batches = MicroBatchSplitter(settings.micro_batch_size, 0, coordinator.world_size).split(settings.batch_size)
    contrastive = {
        f"losses.{name}": loss for name, loss in train_module.losses.items() if isinstance(loss, Contrastive)
    }
    synchronises = settings.sync_batchnorm and run_type == "train"
    for name in ["training.sync_batchnorm"] * synchronises + [*contrastive] * (run_type != "predict"):
        if len(micro_batches) > coordinator.world_size:
            message = f"needs one micro-batch a rank, and there are {len(micro_batches)} for {coordinator.world_size}."
            raise config.error(name, f"{message} Set training.micro_batch_size=null.")
    if coordinator.world_size > 1:
        for loss in contrastive.values():
            loss.all_gather = AllGather(
                backend.all_reduce, coordinator.rank, coordinator.world_size, max(map(len, micro_batches))
            )
        if synchronises:
            synchronise_batch_norms(train_module, backend.all_reduce)


def distribute(train_module: TrainModule, backend: Backend, config: Config) -> nn.Module:
    """Return the module to call for a training pass."""
    settings = config.settings.training
    _connect_ranks(train_module, backend, config)
    fill = Materialiser(train_module, settings.seed) if settings.meta_init else lambda _: None
    channels_last = wants_channels_last(train_module.model, config)

    def materialise(module: nn.Module) -> None:
        fill(module)
        if channels_last and isinstance(module, nn.Conv2d):
            use_channels_last(module, weight_too=backend.keeps_strides)

    if settings.compile:
        train_module.compile_training("max-autotune-no-cudagraphs" if settings.compile == "max-autotune" else None)
    return backend.wrap(train_module, materialise)


def warn_of_layout_dependence(train_module: TrainModule, config: Config, world_size: int) -> None:
    settings, model = config.settings.training, train_module.model
    if world_size > 1 and settings.micro_batch_size is None:
        kinds = ["dropout"] * has_dropout(model) + ["BatchNorm"] * (
            has_batch_norm(model) and not settings.sync_batchnorm
        )
        size = -(-settings.batch_size // world_size)
        remedy = f"Set training.micro_batch_size={size} to get this run's result on any number."
        if any(
            isinstance(module, AcrossRanks) for module in train_module.modules()
        ):  # They allow no fixed micro-batches.
            remedy = "To avoid that, turn dropout off and set training.sync_batchnorm=true."
        if kinds:
            log.warning(
                f"The model has {' and '.join(kinds)}, so its result depends on the number of workers. {remedy}"
            )


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BATCH_NORMS) and module.training for module in model.modules())


def has_dropout(model: nn.Module) -> bool:
    def rate(module: nn.Module) -> Any:
        if not module.training:  # Frozen.
            return 0
        if any(word in type(module).__name__ for word in ("Drop", "StochasticDepth")):
            return getattr(module, "p", getattr(module, "drop_prob", 1))
        return getattr(module, "dropout", 0)  # Attention and recurrent layers.

    return any(isinstance(rate(module), int | float) and rate(module) > 0 for module in model.modules())


def build_metrics(components: Components, data: Data, config: Config) -> dict[str, MetricAdapter]:
    """In a mixture, a metric that names no task becomes `name/task` for each."""
    metrics = {}
    for name, part in components.group("metrics").items():
        named = _task_of(part, data, config)
        for task in [named] if named else data.info.get("tasks", [None]):
            info = info_of(data.info, task)
            _refuse_single_labels(part, info, config)
            metric = part.build(info)
            options: dict[str, Any] = part.options | {"for_task": task}
            metrics[name if task == named else f"{name}/{task}"] = MetricAdapter(metric, **options)
    return metrics


def _refuse_single_labels(metric: Component, info: Mapping[str, Any], config: Config) -> None:
    """torchmetrics would only say that `num_labels` is no number."""
    if metric.argument("task") == "multilabel" and metric.takes("num_labels") and "num_labels" not in info:
        raise config.error(
            metric.key,
            "is for several labels a sample, and the dataset does not say that it has them.\n"
            "If a column holds lists such as 'a;b', name it as in dataset.columns.labels=tags. With one label a "
            "sample, drop objective=multi_label. A dataset of your own gives `num_labels` in its info().",
        )


def missing_labels(split: str, data: Data, train_module: TrainModule, metrics: dict[str, MetricAdapter]) -> set[str]:
    """The keys that scoring reads and that the split's items lack."""
    missing = set()
    for task, keys in data.keys[split].items():
        readers = [
            *(item for item in metrics.values() if item.for_task == task),
            *train_module.losses_for(task).values(),
        ]
        needed = {getattr(reader, "target_key", None) for reader in readers}
        needed |= {"targets"} & data.keys.get("train", {}).get(task, set())
        missing |= {str(name) for name in needed if name} - keys
    return missing


def build_evaluator(
    splits: list[str],
    data: Data,
    train_module: TrainModule,
    metrics: dict[str, MetricAdapter],
    backend: Backend,
    config: Config,
) -> Evaluator:
    """Close it, to end its loader workers."""
    loaders = {split: build_loader(data.readers[split], config, backend, training=False) for split in splits}
    return Evaluator(train_module, backend, loaders, metrics, config.settings.training.seed, data.info)


def refuse_foreign_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ConfigError(
            "A process group already exists. Lockstep makes its own: remove the call to init_process_group."
        )
