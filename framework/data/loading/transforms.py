"""`batch_transforms`: what is done to a training micro-batch once it is joined."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from framework.contracts import Batch
from framework.data.loading.mixing import Mixing
from framework.errors import SettingError
from framework.utils.seeding import key, seed_all

# From a micro-batch, the sample before it, what tells its update from every other, and its number.
Transform = Callable[[Batch, Callable[[], Batch], tuple[int, ...], int], Batch]


@dataclass(frozen=True)
class BatchTransforms:
    """One of MixUp and CutMix is drawn for each update, as their recipes have it. The others follow, in order."""

    named: Mapping[str, Any]
    seed: int

    def __call__(self, batch: Batch, previous: Callable[[], Batch], update: tuple[int, ...], number: int) -> Batch:
        """`update` tells it from every other. `number` is the micro-batch's."""
        if mixers := [item for item in self.named.values() if isinstance(item, Mixing)]:
            before = previous()
            seed_all(key(self.seed, "mix", *update))
            batch = mixers[key(self.seed, "mixer", *update) % len(mixers)](batch, before)
        for name, transform in self.named.items():
            if not isinstance(transform, Mixing):
                seed_all(key(self.seed, "batch transform", name, *update, number))
                if not isinstance(batch := transform(dict(batch)), Mapping):
                    problem = f"returned a {type(batch).__name__}. Take the batch, a dict, and return it."
                    raise SettingError(f"batch_transforms.{name}", problem)
        return batch
