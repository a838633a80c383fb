"""The passes over a split's prompts, in which text is generated."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import Subset

from framework.config.schema import Generation, Settings
from framework.data.loading.tasks import Tasks, prompts_in
from framework.distributed.backends.base import Backend
from framework.evaluation.generation import PromptPass, reads_text
from framework.factory.datasets import Data
from framework.factory.loaders import build_loader
from framework.metrics.adapter import MetricAdapter
from framework.step.rewards import Rewards
from framework.step.train_module import TrainModule

_LEAST_ROOM = 128


def generates(data: Data, split: str) -> bool:
    """Whether the split's task generates or, in a mixture, that of every part."""
    return all(data.tasks[name].generates for name in data.first_batches[split])


def has_prompts(data: Data) -> bool:
    return any(generates(data, split) for split in data.readers)


def room_for_answers(data: Data, generation: Generation) -> int:
    """What `generation.max_new_tokens: auto` becomes, so that no metric scores texts that were cut short."""
    infos = data.info.get("tasks", {None: data.info}).values()
    return max(_LEAST_ROOM, generation.min_new_tokens or 0, *(int(own.get("answer_room", 0)) for own in infos))


def describe_generation(settings: Settings, data: Data) -> dict[str, Any]:
    """Return what `model/` records of text generation."""
    if not generates(data, "train"):
        return {}
    return {"generation": generation_settings(settings), "precision": settings.training.precision}


def build_prompt_passes(
    splits: Sequence[str],
    data: Data,
    root: TrainModule,
    metrics: Mapping[str, MetricAdapter],
    backend: Backend,
    settings: Settings,
    rewards: Rewards | None,
) -> dict[str, PromptPass]:
    """Over all prompts for a prediction or a metric of text, and otherwise over the few that the loggers show."""
    passes, generation, model, training = {}, settings.generation, root.model, settings.training
    if root.rolls_out:  # Its micro-batches are sized for groups of texts, and here a prompt gets one.
        sizes = {"micro_batch_size": generation.batch_size, "batch_size": generation.batch_size * backend.world.dp_size}
        training = training.model_copy(update=sizes)
    scoring = [name for name, adapter in metrics.items() if reads_text(adapter)]
    logs_texts = getattr(model, "generates", False) and settings.run_type == "train" and any(settings.loggers.values())
    shown = generation.examples if logs_texts else 0
    for split in splits:
        if not generates(data, split):
            continue
        prompts = prompts_in((reader := data.readers[split]).dataset)
        if settings.run_type == "predict":
            count = len(prompts)
        else:
            count = ((split == "val" and generation.val_prompts) or len(prompts)) if scoring else shown
        if count:
            given = generation_settings(settings) | {"synced": backend.shards_passes and backend.world.size > 1}
            collate = functools.partial(_with_generation, reader.collate, given)
            own = replace(reader, dataset=_spread(prompts, count), collate=collate)
            batching = training if count > shown else training.model_copy(update={"num_workers": 0})
            loader = build_loader(own, batching, backend, training=False)
            most = given["max_new_tokens"]
            passes[split] = PromptPass(loader, reader.dataset, data.tasks, most, generation.examples, rewards)
    return passes


def generation_settings(settings: Settings) -> dict[str, Any]:
    given = settings.generation
    return given.model_dump() | {"seed": settings.training.seed if given.seed is None else given.seed}


def _with_generation(collate: Callable[[Sequence[Any]], Any], generation: dict[str, Any], items: Sequence[Any]) -> Any:
    return {**collate(items), "generation": generation}


def _spread(prompts: Any, count: int) -> Any:
    """Choose `count` prompts that are evenly spread, or that many of each task of a mixture."""
    if isinstance(prompts, Tasks):
        return Tasks({task: _spread(prompts.part(task), count) for task in prompts.starts}, "proportional", None)
    return (
        Subset(prompts, [number * len(prompts) // count for number in range(count)])
        if count < len(prompts)
        else prompts
    )
