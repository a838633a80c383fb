"""Building the config's `rewards`, and what a rule needs to generate inside an update. All ranks call these."""

import inspect
from typing import Any

from torch import nn

from framework.config.instantiate import Component
from framework.data.loading.batches import MicroBatch
from framework.data.loading.longest import batch_of, longest_sample
from framework.distributed.backends.base import Backend, World
from framework.errors import SettingError
from framework.factory.datasets import Data, run_first
from framework.factory.entry_keys import entry_keys
from framework.factory.generation import generation_settings
from framework.run.deadline import TEARDOWN_SECONDS
from framework.run.job import Job
from framework.step.rewards import Rewards
from framework.step.rollouts import Rollouts
from framework.step.train_module import TrainModule
from framework.utils.activity import doing
from framework.utils.seeding import key, seed_all

_WITH_ROWS = "needs a dataset that gives each prompt with its row. Use dataset=prompts."


def build_rewards(job: Job, data: Data, world: World) -> Rewards | None:
    """One rank builds first, so that a reward model is downloaded once. A prediction calls no reward."""
    entries, settings, coordinator = job.components.group("rewards"), job.config.settings, job.coordinator
    if not entries or settings.run_type == "predict":
        return None
    if not all("row" in keys for own in data.keys.values() for keys in own.values()):
        raise SettingError(f"rewards.{next(iter(entries))}", _WITH_ROWS)
    named: dict[str, Any] = {}

    def build() -> None:
        seed_all(key(settings.training.seed, "rewards"))
        named.update({name: _build_reward(entry, job, world) for name, entry in entries.items()})

    def abort(error: Exception) -> None:
        job.allow(coordinator.fail(error), TEARDOWN_SECONDS)

    run_first("build the rewards", build, world)
    with coordinator.no_timeout():
        if not named:
            build()
        weights = {name: float(entry.options.get("weight", 1.0)) for name, entry in entries.items()}
        rewards = Rewards(named, weights, settings.distributed.reward_timeout, world.device, abort)
        splits = [reader.dataset for reader in data.readers.values() if hasattr(reader.dataset, "rows")]
        with doing("checking the rows for the rewards"):
            coordinator.on_rank_zero("rows", lambda: rewards.check(row for split in splits for row in split.rows()))
    return rewards


def build_rollouts(
    job: Job, root: TrainModule, data: Data, backend: Backend, rewards: Rewards | None
) -> Rollouts | None:
    settings = job.config.settings
    if not root.rolls_out:
        if settings.generation.num_completions > 1:
            problem = "is for an update rule that generates while it trains, as that of task=grpo does. Set it to 1."
            raise SettingError("generation.num_completions", problem)
        return None
    for task, keys in data.keys["train"].items():
        if not data.tasks[task].has("complete") or "row" not in keys:
            raise SettingError("update_rule", f"has roll_out(), which {_WITH_ROWS}")
    # A loss takes the texts for draws from the model itself, so no penalty of the checkpoint's applies.
    generation = generation_settings(settings) | {"do_sample": True, "num_beams": 1}
    generation["repetition_penalty"] = generation["repetition_penalty"] or 1.0
    generation["no_repeat_ngram_size"] = generation["no_repeat_ngram_size"] or 0
    rollouts = Rollouts(root, backend, data.tasks, rewards, generation, settings.training.orders_sums)
    for task in data.keys["train"]:  # A prompt that leaves too little room should not end the run hours from now.
        longest = [longest_sample(data.readers["train"], task)]
        rollouts.complete([MicroBatch(0, batch_of(data.readers["train"], longest), longest)], generation, made_up=True)
    return rollouts


def _build_reward(entry: Component, job: Job, world: World) -> Any:
    """A function that still lacks arguments is the reward itself, and does not make one."""
    if inspect.isfunction(entry.target) and entry.lacking(()):
        entry = Component(entry.key, {**entry.spec, "_partial_": True}, job.config.error, entry_keys)
    reward = entry.build()
    try:
        signature = inspect.signature(reward.forward if isinstance(reward, nn.Module) else reward)
        signature.bind("texts", "rows")
        # A function for TRL names the columns that it reads, and would take the rows for one of them.
        fits = "completions" not in signature.parameters or list(signature.parameters)[:2] == ["completions", "rows"]
    except TypeError:
        fits = False
    if not fits:
        raise SettingError(
            f"{entry.key}._target_",
            f"{entry.path} must take (texts, rows): a list of texts and, for each, a dict of its row's columns.",
        )
    return reward.to(world.device).eval() if isinstance(reward, nn.Module) else reward
