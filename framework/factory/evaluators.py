"""The metrics, and the evaluator that feeds them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from framework.config.instantiate import Component
from framework.config.schema import Settings
from framework.data.loading.tasks import has_targets
from framework.distributed.backends.base import Backend
from framework.distributed.fixed_order import fixed_order
from framework.errors import OTHER_OBJECTIVE, ConfigError, SettingError, abridge, suggest
from framework.evaluation.evaluator import Evaluator
from framework.factory.checks.metric_limits import refuse_outsized
from framework.factory.checks.targets import refuse_real_targets
from framework.factory.components import Components
from framework.factory.datasets import Data
from framework.factory.generation import build_prompt_passes, generates
from framework.factory.loaders import build_loader
from framework.losses.classification import CrossEntropy
from framework.losses.contrastive import PairLoss
from framework.losses.tensor_loss import TensorLoss
from framework.metrics.adapter import MetricAdapter
from framework.metrics.recall import RecallAtK
from framework.step.rewards import Rewards
from framework.step.train_module import TrainModule
from framework.targets.kinds import info_of
from framework.utils.console import log


def build_metrics(components: Components, data: Data, train_module: TrainModule) -> dict[str, MetricAdapter]:
    """In a mixture, a metric that names no task becomes `name/task` for each."""
    metrics = {}
    for name, part in components.group("metrics").items():
        named = data.task_of(part)
        for task in [named] if named else data.info.get("tasks", [None]):
            info = info_of(data.info, task)
            _refuse_single_labels(part, info)
            refuse_real_targets(part, info)
            told = _told_by_losses(part, train_module.losses_for(task).values())
            refuse_outsized(part, {**told, **info}, data, task)
            metric = part.build({**told, **info})
            options: dict[str, Any] = {"from_logits": told.get("from_logits", True)}
            if isinstance(metric, RecallAtK):
                options |= _keys_of_pairs(train_module.losses_for(task).values(), data, task)
            options |= {**part.options, "for_task": task}
            metrics[name if task == named else f"{name}/{task}"] = MetricAdapter(metric, **options)
    return metrics


def _told_by_losses(metric: Component, losses: Iterable[nn.Module]) -> dict[str, Any]:
    """What a loss on the same output shows of it, and of the targets."""
    told: dict[str, Any] = {}
    for loss in losses:
        if isinstance(loss, CrossEntropy) and loss.output_key == metric.spec.get("output_key", "scores"):
            if loss.class_dim is not None:
                told["class_dim"] = loss.class_dim
            if loss.ignore_index != -100:
                told["ignore_index"] = loss.ignore_index
        if isinstance(loss, TensorLoss) and loss.output_key == metric.spec.get("output_key", "scores"):
            if loss.has_classes_second:
                told["class_dim"] = 1
            if getattr(loss.loss, "ignore_index", None) not in (None, -100):
                told["ignore_index"] = loss.loss.ignore_index
            if isinstance(loss.loss, nn.BCELoss):
                told["from_logits"] = False
    return told


def _keys_of_pairs(losses: Iterable[nn.Module], data: Data, task: str | None) -> dict[str, Any]:
    """Recall ranks the pairs that a contrastive loss compares, in the same groups."""
    for loss in losses:
        if isinstance(loss, PairLoss):
            group = loss.group_key or RecallAtK.target_key
            has_groups = any(group in keys.get(task, ()) for keys in data.keys.values())
            return {"output_key": loss.output_keys} | ({"target_key": group} if has_groups else {"has_targets": False})
    return {}


def _refuse_single_labels(metric: Component, info: Mapping[str, Any]) -> None:
    """torchmetrics would only say that `num_labels` is no number."""
    if metric.argument("task") == "multilabel" and metric.takes("num_labels") and "num_labels" not in info:
        raise SettingError(
            metric.key,
            "is for several labels a sample, and the dataset does not say that it has them.\n"
            "If a column holds lists such as 'a;b', name it as in dataset.columns.labels=tags. With one label a "
            "sample, drop objective=multi_label. A dataset of your own gives `num_labels` in its info().",
        )


def missing_labels(split: str, data: Data, train_module: TrainModule, metrics: dict[str, MetricAdapter]) -> set[str]:
    """The keys that scoring reads and that the split's items lack."""
    missing = set()
    for task, keys in data.keys[split].items():
        needed = {item.target_key for item in metrics.values() if item.for_task == task} - keys - {None}
        if needed and has_targets(data.readers[split].dataset, task):  # A metric may read a column of the truth.
            with suppress(KeyError):  # A dataset need not say that it has no targets.
                needed -= data.tasks[task].truth(data.first_batches[split][task], [0]).keys()
        if not train_module.rolls_out:
            needed |= {getattr(loss, "target_key", None) for loss in train_module.losses_for(task).values()}
        needed |= {"targets"} & data.keys.get("train", {}).get(task, set())
        needed -= {"references"} if generates(data, split) else set()
        missing |= {str(name) for name in needed if name} - keys
    return missing


def build_evaluator(
    splits: list[str],
    data: Data,
    train_module: TrainModule,
    metrics: dict[str, MetricAdapter],
    backend: Backend,
    settings: Settings,
    rewards: Rewards | None = None,
) -> Evaluator:
    """Close it, to end its loader workers."""
    training = settings.training
    batches = {split: data.integration.evaluation_batches(split, training, backend.world.dp_size) for split in splits}
    loaders = {split: build_loader(data.readers[split], batches[split], backend, training=False) for split in splits}
    datasets = {split: data.readers[split].dataset for split in splits}
    prompts = build_prompt_passes(splits, data, train_module, metrics, backend, settings, rewards)
    return data.integration.evaluator(
        train_module,
        backend,
        loaders,
        metrics,
        training.seed,
        data.tasks,
        datasets,
        prompts,
        fixed_order(training, backend),
    )


def labelled_splits(data: Data, train_module: TrainModule, metrics: dict[str, MetricAdapter]) -> list[str]:
    """Return those of val and test that can be scored."""
    missing = {split: missing_labels(split, data, train_module, metrics) for split in data.readers}
    for name in missing["train"]:
        if all(name in lacking for lacking in missing.values()):
            present = set().union(*data.keys["train"].values())
            if present == {0}:
                raise SettingError("dataset", "its items have no target. Give (x, y) or, for an autoencoder, (x, x).")
            raise ConfigError(
                f"The dataset's items have no '{name}'. {suggest(name, present)}\n"
                f"Rename the entry, or set target_key on the losses and metrics that read it. {OTHER_OBJECTIVE}"
            )
    others = [split for split in data.readers if split != "train" and data.integration.scores(split)]
    for split in others:
        if missing[split]:
            log.info(f"The {split} split has no {abridge(missing[split])}, so it is not scored. Use run_type=predict.")
    return [split for split in others if not missing[split]]
