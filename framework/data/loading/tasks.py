"""One split of a mixture."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset

from framework.data.items import as_dict
from framework.data.loading.lengths import Lengths
from framework.data.loading.mixture_sampler import MixtureSampler, Sampling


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
        name, own = self.locate(index)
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
    def prompts(self) -> "Tasks":
        return Tasks(
            {name: prompts_in(part) for name, part in self.parts_by_task.items()}, self._sampling, self._weights
        )

    def locate(self, index: int) -> tuple[str, int]:
        """Return the name of the part that holds a sample, and the sample's index there."""
        name = self._names[bisect_right(self._bounds, index) - 1]
        return name, index - self.starts[name]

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


def prompts_in(split: Any) -> Any:
    """Return the items to generate from. They are the split's own, unless it has `prompts`, as a chat's does."""
    return split.prompts if "prompts" in dir(split) else split  # getattr would hide an error within the property.


def locate(split: Any, index: int) -> tuple[str | None, Any, int]:
    """Return the name of the mixture's part, if there is one, the dataset that holds a sample, and its index there."""
    if not isinstance(split, Tasks):
        return None, split, index
    name, own = split.locate(index)
    return name, split.part(name), own


def has_targets(split: Any, name: str | None = None) -> bool:
    """False for a split, or a mixture's part of it, that says it has none. Its task is then not asked for the truth."""
    return bool(getattr(split.part(name) if name and isinstance(split, Tasks) else split, "has_targets", True))


def sample_to_draw(split: Any, index: int) -> Any:
    """Return what a task's `draw` gets: the sample before it is encoded or, where the dataset has none, the item."""
    _, dataset, own = locate(split, index)
    return dataset.sample(own) if hasattr(dataset, "sample") else dataset[own]
