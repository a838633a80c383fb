"""Generation inside an update: a rule's `roll_out` turns each micro-batch of prompts into the batch to train on.

All micro-batches are rolled out before the first pass, so the losses can count the tokens of the whole update.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from framework.contracts import Batch, Completion, Output
from framework.data.loading.batches import MicroBatch
from framework.data.task_adapter import TaskAdapters
from framework.distributed.backends.base import Backend
from framework.errors import SettingError, suggest
from framework.step.forward import call_model
from framework.step.logged import as_sums
from framework.step.rewards import Rewards
from framework.step.train_module import TrainModule
from framework.step.transfer import to_device
from framework.utils.activity import doing
from framework.utils.devices import is_out_of_memory
from framework.utils.process_state import evaluating
from framework.utils.seeding import key, seed_all

Groups = list[list[Completion]]  # For each prompt, its completions.


class RolledOut(NamedTuple):
    batches: list[Batch]
    logged: list[dict[str, Any]]  # The sums of each micro-batch's rewards and lengths.
    steps: int
    tokens: int  # This rank has generated so many.
    examples: list[dict[str, Any]]  # A few of this rank's texts, for the loggers.


@dataclass(frozen=True)
class Rollouts:
    root: TrainModule
    backend: Backend
    tasks: TaskAdapters
    rewards: Rewards | None
    generation: Mapping[str, Any]
    keeps_apart: bool  # Whether no micro-batch's rounding may depend on which others its rank has.

    def run(self, update: int, micro_batches: Sequence[MicroBatch]) -> RolledOut:
        """Small batches generate slowly, so a rank generates for several of its micro-batches at once."""
        texts = len(micro_batches[0].indices) * self.generation["num_completions"]
        is_alone = self.keeps_apart or self.backend.shards_passes
        together = 1 if is_alone else max(1, self.generation["batch_size"] // texts)
        rollouts: list[_Rollout] = []
        with evaluating(self.root), doing(f"generating the texts of update {update:,}"):
            for start in range(0, len(micro_batches), together):
                shared = _SharedGeneration(self, micro_batches[start : start + together], update)
                rollouts += [_Rollout(self, own, shared) for own in shared.micro_batches]
            batches = [self._roll_out(rollout) for rollout in rollouts]
        examples = [
            {"prompt": prompt, "text": own.text, "references": [], "reward": own.reward}
            for prompt, own in rollouts[0].made[: self.generation["examples"]]
        ]
        logged = [_logged([own for _, own in rollout.made]) for rollout in rollouts]
        tokens = sum(own.length for rollout in rollouts if not rollout.micro_batch.filler for _, own in rollout.made)
        return RolledOut(batches, logged, rollouts[0].steps, tokens, examples)

    def largest(self, batch: Batch, samples: int) -> Batch:
        """Return the batch that these prompts give if no text ends early. Nothing is generated or scored."""
        micro_batch = MicroBatch(0, batch, range(samples))
        with evaluating(self.root):
            return self._roll_out(_Rollout(self, micro_batch, _SharedGeneration(self, [micro_batch], None)))

    def complete(self, micro_batches: Sequence[MicroBatch], settings: Mapping[str, Any], made_up: bool) -> Groups:
        def run(batch: Batch) -> Output:
            return call_model(self.root.model, to_device(batch, self.backend.world.device))

        task = self.tasks[micro_batches[0].task]
        try:
            groups: Groups = task.own.complete(None if made_up else run, [own.batch for own in micro_batches], settings)
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(micro_batches) == 1:
                raise
            texts = settings["num_completions"] * sum(len(own.indices) for own in micro_batches)
            problem = f"generating {texts} texts at once ran out of memory. Set it to {texts // 2}."
            raise SettingError("generation.batch_size", problem) from error
        return groups

    def _roll_out(self, rollout: "_Rollout") -> Batch:
        micro_batch, device = rollout.micro_batch, self.backend.world.device
        seed_all(key(rollout.shared.seed, micro_batch.number), device)
        batch = self.root({}, device.type, len(micro_batch.indices), call=partial(self.root.rule.roll_out, rollout))
        if not isinstance(batch, Mapping):
            problem = f"roll_out() returned a {type(batch).__name__}. Return a batch, as rollout.collate() gives it."
            raise SettingError("update_rule", problem)
        placed: Batch = to_device({**batch, **({"task": micro_batch.task} if micro_batch.task else {})}, device)
        return placed


class _SharedGeneration:
    """The first micro-batch to ask for texts generates them for the others too. A memory trial has no `update`."""

    def __init__(self, owner: Rollouts, micro_batches: Sequence[MicroBatch], update: int | None) -> None:
        self._owner, self.micro_batches, self.is_trial = owner, micro_batches, update is None
        self.seed = key(owner.generation["seed"], "rollout", update or 0)
        self._made: dict[tuple[int, str], dict[int, Groups]] = {}  # By call, and then by micro-batch.

    def groups_for(self, micro_batch: MicroBatch, call: int, changes: Mapping[str, Any]) -> Groups:
        owner, backend = self._owner, self._owner.backend
        settings = {**owner.generation, "seed": key(self.seed, call), **changes}
        settings["synced"] = backend.shards_passes and backend.world.size > 1
        if self.is_trial:
            return owner.complete([micro_batch], settings, made_up=True)
        if micro_batch.filler:  # Where a pass holds collectives, even a filler has to generate.
            short = settings if settings["synced"] else settings | {"max_new_tokens": 1}
            return owner.complete([micro_batch], short, made_up=not settings["synced"])
        made = self._made.setdefault((call, repr(changes)), {})
        if micro_batch.number not in made:
            waiting = [own for own in self.micro_batches if not own.filler and own.number >= micro_batch.number]
            groups = iter(owner.complete(waiting, settings, made_up=False))
            made |= {own.number: [next(groups) for _ in own.indices] for own in waiting}
        return made.pop(micro_batch.number)


class _Rollout:
    """The `Rollout` of one micro-batch."""

    def __init__(self, owner: Rollouts, micro_batch: MicroBatch, shared: _SharedGeneration) -> None:
        self._owner, self.micro_batch, self.shared = owner, micro_batch, shared
        self.model, self.losses, self.generation = owner.root.model, dict(owner.root.losses), owner.generation
        self.batch, self.steps = micro_batch.batch, 1
        self.made: list[tuple[str, Completion]] = []  # Each with its prompt.
        self._calls = 0

    def generate(self, **changes: Any) -> Groups:
        if unknown := [name for name in changes if name not in self.generation]:
            advice = suggest(unknown[0], self.generation)
            raise SettingError("update_rule", f"rollout.generate() has no setting '{unknown[0]}'. {advice}")
        groups, self._calls = self.shared.groups_for(self.micro_batch, self._calls, changes), self._calls + 1
        groups = [self._scored(group, number) for number, group in enumerate(groups)]
        self.made += [
            (prompt, own) for prompt, group in zip(self.batch["prompt"], groups, strict=True) for own in group
        ]
        return groups

    def collate(self, completions: Sequence[Completion]) -> dict[str, Any]:
        if not completions:
            problem = "rollout.collate() got no completion. Every pass needs one, so keep one with a weight of 0."
            raise SettingError("update_rule", problem)
        batch = self._owner.tasks[self.micro_batch.task].own.collate_completions(completions, self.batch)
        return dict(to_device(batch, self._owner.backend.world.device))

    def _scored(self, group: list[Completion], number: int) -> list[Completion]:
        if not (rewards := self._owner.rewards):
            return group
        if self.shared.is_trial or self.micro_batch.filler:  # Rewards that differ let a rule drop no text.
            scores = [dict.fromkeys(rewards.named, float(place % 2)) for place in range(len(group))]
            totals = [float(place % 2) for place in range(len(group))]
        else:
            row, place = self.batch["row"][number], self.batch["place"][number]
            scores = rewards.score([own.text for own in group], row, place, key(self.shared.seed, self._calls))
            totals = list(map(rewards.total, scores))
        return [replace(own, reward=total, rewards=its) for own, total, its in zip(group, totals, scores, strict=True)]


def _logged(completions: Sequence[Completion]) -> dict[str, Any]:
    totals: dict[str, float] = {}
    for own in completions:
        values = {"completion_length": own.length, "unfinished_share": own.is_cut_off}
        rewards = {"reward": own.reward} | {f"reward/{name}": value for name, value in own.rewards.items()}
        for name, value in (values | rewards if own.rewards else values).items():
            totals[name] = totals.get(name, 0.0) + value
    return {
        key: value for name, total in totals.items() for key, value in as_sums(name, total, len(completions)).items()
    }
