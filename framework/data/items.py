"""Items and batches of plain PyTorch, which are tuples, as the dicts that Lockstep passes around."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from framework.contracts import Batch
from framework.errors import DataError

Method = TypeVar("Method", bound=Callable[..., Any])


def ignores_pixels(method: Method) -> Method:
    """Mark a `__getitem__` or `collate` that only passes images on, so they may stay bytes up to the device."""
    vars(method)["ignores_pixels"] = True
    return method


def as_dict(item: Any) -> Batch:
    """A tuple's last element is `targets`, and the others are under 0, 1, ... A lone element is an input."""
    if isinstance(item, Mapping):
        return item
    elements = (item,) if isinstance(item, Tensor | np.ndarray) else item
    if not isinstance(elements, tuple | list) or not elements:
        raise DataError(
            f"dataset: an item is of type {type(item).__name__}. It must be a tuple such as (image, label), or a dict "
            "such as {'image': image, 'targets': label}."
        )
    if len(elements) == 1:
        return {0: elements[0]}
    return {**dict(enumerate(elements[:-1])), "targets": elements[-1]}


def positional_inputs(batch: Batch) -> list[Any]:
    """Empty for a batch of dicts. An input that is None in every item has no entry."""
    positions = [key for key in batch if type(key) is int]
    return [batch.get(position) for position in range(max(positions, default=-1) + 1)]
