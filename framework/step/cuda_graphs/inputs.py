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

    def __init__(self, batch: Batch, scales: Scales) -> None:
        self._batch, self.scales = map_leaves([_kept(batch), scales], copied)
        self._places = tensors_in([self._batch, self.scales])

    @property
    def batch(self) -> Batch:
        """A new dict of the same tensors, since a model may put others into its batch."""
        batch: Batch = map_leaves(self._batch, lambda leaf: leaf)
        return batch

    def fill(self, batch: Batch, scales: Scales) -> None:
        for place, value in zip(self._places, tensors_in([_kept(batch), scales]), strict=True):
            place.copy_(value)


def _kept(value: Any) -> Any:
    return (
        {name: _kept(item) for name, item in value.items() if _is_kept(item)} if isinstance(value, Mapping) else value
    )


def _is_kept(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, Tensor) for item in value)
    return isinstance(value, (Tensor, Mapping, *_CONSTANTS))
