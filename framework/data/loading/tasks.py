"""One split of a mixture."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset

from framework.data.items import as_dict
from framework.data.loading.lengths import Lengths
from framework.data.loading.mixture_sampler import MixtureSampler, Sampling
from framework.tasks.language.processing.processor import ChatProcessor


class Tasks(Dataset[dict[str, Any]]):
    """The tasks' samples, one task after another."""

    def __init__(self, parts: dict[str, Any], sampling: Sampling, weights: Mapping[str, float] | None) -> None:
        self.parts_by_task, self._sampling, self._weights = parts, sampling, weights
        self._names = list(parts)
        self._bounds = [0, *accumulate(map(len, parts.values()))]
        self.starts = dict(zip(parts, self._bounds, strict=False))

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self._names[bisect_right(self._bounds, index) - 1]
        own = index - self.starts[name]
        return {"id": own, **as_dict(self.parts_by_task[name][own]), "task": name}

    @property
    def lengths(self) -> Lengths | None:
        """A batch is from one task, so those that have none keep their order."""
        own = [getattr(part, "lengths", None) for part in self.parts_by_task.values()]

        def measure(index: int) -> int:
            task = bisect_right(self._bounds, index) - 1
            return 0 if (lengths := own[task]) is None else int(lengths[index - self._bounds[task]])

        return Lengths(measure) if any(lengths is not None for lengths in own) else None

    @property
    def prompts(self) -> "Tasks | None":
        """What text is generated from, where every task has that."""
        own = {name: getattr(part, "prompts", None) for name, part in self.parts_by_task.items()}
        is_whole = all(isinstance(getattr(part, "processor", None), ChatProcessor) for part in own.values())
        return Tasks(own, self._sampling, self._weights) if own and is_whole else None

    def part(self, task: str) -> Any:
        return self.parts_by_task[task]

    def indices_of(self, task: str) -> range:
        return range(self.starts[task], self.starts[task] + len(self.parts_by_task[task]))

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(part) for name, part in self.parts_by_task.items()}

    def sampler(self, batch_size: int, seed: int | None, training: bool, drop_last: bool = False) -> MixtureSampler:
        sampling = self._sampling if training else "proportional"
        return MixtureSampler(self.sizes, batch_size, seed, sampling, self._weights, drop_last)
