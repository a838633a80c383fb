"""Which task each update is for. Like `BatchSampler`, a pure function of the seed and the update."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from framework.data.loading.sampler import BatchSampler, SampledBatch, permute
from framework.utils.seeding import key

Sampling = Literal["proportional", "weighted", "round_robin"]


class MixtureSampler:
    """An epoch gives each task a fixed number of updates, and each task goes through its own epochs at its own pace.

    Samples are numbered as if the tasks stood one after another. Without a `seed`, they keep that order.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        batch_size: int,
        seed: int | None,
        sampling: Sampling = "proportional",
        weights: Mapping[str, float] | None = None,
        drop_last: bool = False,
    ) -> None:
        self._samplers = [
            BatchSampler(sizes[name], batch_size, None if seed is None else key(seed, name), drop_last=drop_last)
            for name in sizes
        ]
        self._starts = [0, *accumulate(sizes.values())]
        self._seed, self._in_turn = seed, sampling == "round_robin"
        self._quotas = [sampler.updates_per_epoch for sampler in self._samplers]
        if sampling == "round_robin":
            self._quotas = [max(self._quotas)] * len(sizes)
        elif sampling == "weighted":
            shares = [(weights or {})[name] for name in sizes]
            self._quotas = [max(1, round(sum(self._quotas) * share / sum(shares))) for share in shares]
        self.updates_per_epoch = sum(self._quotas)
        self._schedule: tuple[int, NDArray[np.int64], NDArray[np.int64]] | None = None

    def batch(self, update: int) -> SampledBatch:
        epoch, step = divmod(update - 1, self.updates_per_epoch)
        if self._schedule is None or self._schedule[0] != epoch:
            self._schedule = epoch, *self._draw(epoch)
        task, turn = int(self._schedule[1][step]), int(self._schedule[2][step])
        own = self._samplers[task].batch(epoch * self._quotas[task] + turn + 1)
        samples = own.samples + self._starts[task]
        return SampledBatch(own.epoch, samples, samples, step + 1 == self.updates_per_epoch)

    def _draw(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the task of each update of the epoch, and how many of that task's updates came before it."""
        steps, tasks = np.arange(self.updates_per_epoch), np.repeat(np.arange(len(self._quotas)), self._quotas)
        if self._in_turn:
            tasks = steps % len(self._quotas)
        elif self._seed is not None:
            tasks = tasks[permute(steps, len(steps), key(self._seed, "tasks", epoch))]
        turns = np.empty_like(steps)
        for task, quota in enumerate(self._quotas):
            turns[tasks == task] = np.arange(quota)
        return tasks, turns
