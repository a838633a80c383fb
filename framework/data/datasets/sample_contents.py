"""Hashes of the inputs of a torch dataset's samples, by which copies are found."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from framework.data.checks.repeats import Contents, Hashes, has_few_values, hashed, joined
from framework.data.items import as_dict
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all

_NO_INPUTS = ("targets", "id")
_MOST_ITEMS, _MOST_BYTES = 100_000, 2**28  # These limit a dataset that every rank has to read item by item.
_MOST_COLUMNS = 64  # Up to this size, each element of a tensor is judged as an input of its own.
_TRIED, _DRAWS = 4, 6  # Items, and how often each is read. A flip of half the images shows almost surely.


def stored_contents(dataset: Any) -> Contents | None:
    """Hash samples that lie in memory in a known way. No item is read, so the dataset's state stays."""
    if type(dataset) is Subset:
        whole = stored_contents(dataset.dataset)
        return whole and whole._replace(ids=whole.ids[np.asarray(dataset.indices, np.int64)])
    if isinstance(dataset, list | tuple):
        return _of_items(dataset)
    if getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__:
        return _of_arrays(dataset.tensors[:-1] or dataset.tensors)
    is_torchvisions = type(dataset).__module__.startswith("torchvision.")
    if is_torchvisions and isinstance(data := getattr(dataset, "data", None), Tensor | np.ndarray):
        return _of_arrays([data])
    return None


def read_contents(dataset: Any) -> Contents | None:
    """Hash every item, unless there is too much to read at each start."""
    with restoring_randomness():
        seed_all(key("contents"))
        if len(dataset) > _MOST_ITEMS or not len(dataset) or not (first := _inputs(dataset[0])):
            return None
        if len(dataset) * sum(map(len, first)) > _MOST_BYTES:
            return None
        return _of_items([dataset[index] for index in range(len(dataset))])


def is_augmented(dataset: Any) -> bool:
    """Whether reading a sample again gives other inputs."""

    def read(index: int, draw: int) -> Any:
        seed_all(key("augmented", index, draw))
        return _inputs(dataset[index])

    with restoring_randomness():
        indices = range(0, len(dataset), max(1, math.ceil(len(dataset) / _TRIED)))
        return any(len({read(index, draw) for draw in range(_DRAWS)}) > 1 for index in indices)


def _of_arrays(arrays: Sequence[Any]) -> Contents | None:
    if not len(arrays[0]) or any(isinstance(array, Tensor) and not _is_plain(array) for array in arrays):
        return None
    columns: list[Hashes] = []
    for array in arrays:
        size = math.prod(array.shape[1:])
        raw = np.frombuffer(_as_bytes(array) or b"", np.uint8).reshape(len(array), -1)
        if 0 < size <= _MOST_COLUMNS and raw.shape[1] // size <= 8:
            columns += list(raw.view(f"u{raw.shape[1] // size}").astype(np.uint64).T)
        else:
            columns.append(hashed(raw))
    return _of_columns(columns)


def _of_items(items: Sequence[Any]) -> Contents | None:
    rows = [_inputs(item) for item in items]
    if not rows or not all(rows) or len(set(map(len, rows))) > 1:
        return None
    first = [value for name, value in as_dict(items[0]).items() if name not in _NO_INPUTS]
    arrays = []
    for value, column in zip(first, zip(*rows, strict=True), strict=True):
        if isinstance(value, Tensor | np.ndarray) and len(set(map(len, column))) == 1 and value.itemsize <= 8:
            arrays.append(np.frombuffer(b"".join(column), f"u{value.itemsize}").reshape(len(rows), -1))
        else:
            arrays.append(hashed(column))
    return _of_arrays(arrays)


def _of_columns(columns: Sequence[Hashes]) -> Contents:
    ids = joined(columns)
    return Contents(ids, has_few_values(columns, ids))


def _inputs(item: Any) -> tuple[bytes, ...]:
    """Empty if one of them is of a kind that has no bytes to compare."""
    if not isinstance(item, Mapping | tuple | list | Tensor | np.ndarray):
        return ()
    found = [_as_bytes(value) for name, value in as_dict(item).items() if name not in _NO_INPUTS]
    known = tuple(value for value in found if value is not None)
    return known if len(known) == len(found) else ()


def _as_bytes(value: Any) -> bytes | None:
    if isinstance(value, Tensor):
        return _flat(value).view(torch.uint8).numpy().tobytes() if _is_plain(value) else None
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype == object else value.tobytes()
    if isinstance(value, list | tuple):
        parts = [_as_bytes(item) for item in value]
        return None if None in parts else repr(parts).encode()
    return ascii(value).encode() if isinstance(value, str | bytes | int | float | None) else None


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)


def _flat(tensor: Tensor) -> Tensor:
    """A copy, since only elements that lie side by side can be viewed as bytes."""
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
