"""A graph reads its inputs from fixed places, so each batch is copied there."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from framework.contracts import Batch
from framework.step.train_module import Scales
from framework.step.transfer import map_leaves, tensors_in

_CONSTANTS = (bool, int, float, str, type(None))


def shape_of(value: Any) -> Hashable:
    """Batches of one shape can share a graph. A single number or word, such as a task's name, is part of it."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Mapping):
        return tuple((name, shape_of(item)) for name, item in value.items() if _is_kept(item))
    return tuple(map(shape_of, value)) if isinstance(value, list | tuple) else value


def copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


class FixedInputs:
    """What a graph cannot follow, such as a list of texts, is left out: a model that reads it runs eagerly."""

    def __init__(self, batches: list[Batch], scales: Scales) -> None:
        self.batches, self.scales = map_leaves([[_kept(batch) for batch in batches], scales], copied)
        self._places = tensors_in([self.batches, self.scales])

    def fill(self, batches: list[Batch], scales: Scales) -> None:
        for place, value in zip(self._places, tensors_in([[_kept(batch) for batch in batches], scales]), strict=True):
            place.copy_(value)


def _kept(value: Any) -> Any:
    return (
        {name: _kept(item) for name, item in value.items() if _is_kept(item)} if isinstance(value, Mapping) else value
    )


def _is_kept(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, Tensor) for item in value)
    return isinstance(value, (Tensor, Mapping, *_CONSTANTS))
