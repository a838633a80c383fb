"""Putting back what a trial changes in a model or a dataset: counters, lists, generators and small tensors."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# What is larger is taken for data or for a cache, and is neither copied nor looked into.
_MOST_COPIED, _MOST_LOOKED_INTO, _MOST_NUMBERS = 10_000, 200, 2**14
_DEPTH = 5
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@contextmanager
def restoring_attributes(holders: Iterable[Any]) -> Iterator[None]:
    """All is put back in place, so an object that two holders share stays shared."""
    with ExitStack() as undo:
        seen: set[int] = set()
        for holder in holders:
            # Lockstep's own parts keep only caches and open files, which must stay as they are.
            if not _is_locksteps(type(holder)):
                is_plain = hasattr(holder, "__dict__") and not isinstance(holder, Tensor)
                _remember(vars(holder) if is_plain else holder, _DEPTH, seen, undo)
        yield


def _remember(value: Any, depth: int, seen: set[int], undo: ExitStack) -> None:
    if not depth or id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    inside: Iterable[Any] = ()
    if isinstance(value, nn.Parameter):
        if type(value) is nn.Parameter:  # A forward pass may assign to `data`.
            undo.callback(setattr, value, "data", value.data)
    elif isinstance(value, Tensor | np.ndarray):
        _remember_numbers(value, undo)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        generator: Any = value
        undo.callback(generator.set_state, generator.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, dict | list | set | deque | tuple):
        if len(value) <= _MOST_COPIED and not isinstance(value, tuple):
            undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        if len(value) <= _MOST_LOOKED_INTO:
            inside = list(value.values() if isinstance(value, dict) else value)
    elif _is_users(type(value)) and hasattr(value, "__dict__"):
        inside = [vars(value)]
    for item in inside:
        _remember(item, depth - 1, seen, undo)


def _is_locksteps(kind: type) -> bool:
    """Ask only which package defines the class, so that moving a module within it changes nothing."""
    return kind.__module__.partition(".")[0] == __name__.partition(".")[0]


def _is_users(kind: type) -> bool:
    """A library's object, such as an image that has since read its file, could break if it were put back."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None or _is_locksteps(kind):
        return kind.__module__ == "__main__"
    return not file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file


def _remember_numbers(values: Any, undo: ExitStack) -> None:
    if type(values) is np.ndarray and values.size <= _MOST_NUMBERS and values.flags.writeable:
        undo.callback(_copy_back_array, values, values.copy())
    elif type(values) is Tensor and values.layout == torch.strided and values.numel() <= _MOST_NUMBERS:
        undo.callback(_copy_back, values.detach(), values.detach().clone())


def _copy_back_array(array: Any, before: Any) -> None:
    if array.tobytes() != before.tobytes():
        np.copyto(array, before)


def _copy_back(tensor: Tensor, before: Tensor) -> None:
    # An unchanged tensor may be read-only, or a view whose elements overlap.
    if tensor.is_contiguous() and not tensor.is_meta and not torch.equal(tensor.nan_to_num(), before.nan_to_num()):
        tensor.copy_(before)


def _refill(container: Any, before: Any) -> None:
    def identities(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))

    if identities(container) != identities(before):
        container.clear()
        if isinstance(container, dict):
            for key, value in before.items():
                container[key] = value
        elif isinstance(container, set):
            container.update(before)
        else:
            container.extend(before)
