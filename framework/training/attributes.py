"""What a model keeps outside its state dict: numbers, plain tensors, unsaved buffers, and objects of those."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.utils.sharded import is_sharded

LARGEST_COPIED = 2**20  # Elements of a tensor. A larger one is known by its sum.
LONGEST = 1000  # Items of a list or dict.
_NOT_THE_MODELS = {*vars(nn.Module()), "precomputed"}  # The last is Lockstep's switch on a frozen encoder.
_SEQUENCES = (list, tuple, deque)
ABSENT: Any = object()
_LIBRARIES = ("builtins", "torch", "transformers", "peft", "timm", "framework")  # Their objects hold settings.

Changes = dict[str, list[str]]  # By a module's name, the names of its attributes.


class _Large(NamedTuple):
    tensor: Tensor
    total: Tensor


class Attributes:
    """Remembers them as the constructor left them, which is how a resume and `load_model` would find them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {name: module for name, module in model.named_modules() if not _saves_itself(module)}
        self._names = {name: set(_values_of(module)) for name, module in self._modules.items()}
        self._built = {
            name: {
                key: _kept(value)
                for key, value in _values_of(module).items()
                if _is_plain(value) and not _is_view_of_weights(value, model)
            }
            for name, module in self._modules.items()
        }

    def changes(self) -> Changes:
        found = {}
        for name, module in self._modules.items():
            now = _values_of(module)
            changed = [key for key, value in self._built[name].items() if not is_same(value, now.get(key, ABSENT))]
            # Engines add attributes of their own, so a new one counts only as a tensor, or over one of the class.
            new = [key for key in now if key not in self._names[name]]
            changed += [key for key in new if isinstance(now[key], Tensor) or _is_plain(_default_of(module, key))]
            if changed:
                found[name] = changed
        return found

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        return restoring(holders_of(self._modules.values()))

    def undo(self, changes: Changes) -> None:
        """Put back the constructor's values. Call it inside `leaving_no_trace`."""
        for name, keys in changes.items():
            module, built = self._modules[name], self._built[name]
            for key in keys:
                holder: Any = buffers_of(module) if key in buffers_of(module) else vars(module)
                if key in built:
                    holder[key] = _restored(built[key])
                else:
                    del holder[key]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Counters, and numbers and small buffers that training has changed, so that a resume goes on from them.

        A module that has changed anything else keeps a cache, and would believe that it still had it.
        """
        state = {}
        for name, keys in self.changes().items():
            module, now = self._modules[name], _values_of(self._modules[name])
            built = {key: self._built[name].get(key, _default_of(module, key)) for key in keys}
            has_no_others = now.keys() <= {*self._names[name], *keys}
            if has_no_others and all(_is_state(built[key], now.get(key), key in buffers_of(module)) for key in keys):
                state[name] = {key: now[key] for key in keys}
        return state

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for name in saved.keys() & self._modules.keys():
            module = self._modules[name]
            for key, value in saved[name].items():
                own = getattr(module, key, None)
                if isinstance(value, Tensor) and isinstance(own, Tensor) and own.shape == value.shape:
                    setattr(module, key, value.to(own.device))
                elif not isinstance(value, Tensor):
                    setattr(module, key, value)


@contextmanager
def restoring(holders: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Afterwards each dict has the very entries that it had before."""
    before = [(holder, dict(holder)) for holder in holders]
    try:
        yield
    finally:
        for holder, values in before:
            holder.clear()
            holder.update(values)


def holders_of(modules: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """The dicts of the modules' attributes and buffers."""
    return [holder for module in modules for holder in (vars(module), buffers_of(module))]


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The very dict in which a module keeps its own buffers."""
    return module._buffers  # noqa: SLF001 - named_buffers() leaves out those that are None.


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set  # noqa: SLF001 - Torch has no public test of persistence.


def _saves_itself(module: nn.Module) -> bool:
    kind = type(module)
    return any(getattr(kind, name) is not getattr(nn.Module, name) for name in ("state_dict", "_save_to_state_dict"))


def _values_of(module: nn.Module) -> dict[str, Any]:
    own = {key: value for key, value in vars(module).items() if key not in _NOT_THE_MODELS}
    return own | {key: buffers_of(module).get(key) for key in unsaved_buffers(module)}


def _default_of(module: nn.Module, key: str) -> Any:
    return getattr(type(module), key, ABSENT)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_meta and not is_sharded(value)
        return is_dense and not isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
    if isinstance(value, np.ndarray):
        return value.size <= LARGEST_COPIED and value.dtype != object
    if isinstance(value, dict) or type(value) in _SEQUENCES:
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and len(value) <= LONGEST and all(_is_plain(item, depth - 1) for item in items)
    if _is_helper(value):
        return _is_plain(vars(value), depth)
    return value is None or isinstance(value, int | float | str | np.generic)


def is_only_attributes(value: Any) -> bool:
    """Whether a copy of an object's attributes is a copy of the object, which it is not for a handle or a layer."""
    kind: Any = type(value)
    is_special = kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or isinstance(value, nn.Module)
    return hasattr(value, "__dict__") and not is_special


def _is_helper(value: Any) -> bool:
    """An object of the user's own class, such as one that keeps a running mean."""
    return is_only_attributes(value) and type(value).__module__.partition(".")[0] not in _LIBRARIES


def _is_view_of_weights(value: Any, model: nn.Module) -> bool:
    """Loading the weights fills such a tensor too. It stops being a view when the model moves to another device."""
    if not isinstance(value, Tensor) or not value.is_cpu:
        return False
    weights = (item for item in model.parameters() if item.is_cpu and _is_plain(item.detach()))
    return any(item.untyped_storage().data_ptr() == value.untyped_storage().data_ptr() for item in weights)


def mapped(value: Any, function: Any) -> Any:
    """Copy a container or a simple object, with `function` applied to each of its items."""
    if isinstance(value, dict):
        other = copy.copy(value)
        for key, item in value.items():  # A Counter's update() would add.
            other[key] = function(item)
        return other
    if _is_helper(value):
        twin = object.__new__(type(value))
        vars(twin).update(mapped(vars(value), function))
        return twin
    if isinstance(value, deque):
        return deque(map(function, value), value.maxlen)
    return type(value)(map(function, value)) if type(value) in _SEQUENCES else copy.copy(value)


def _kept(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return mapped(value, _kept)
    return value.detach().clone() if value.numel() <= LARGEST_COPIED else _Large(value, _total(value))


def _restored(kept: Any) -> Any:
    if isinstance(kept, _Large):  # Zeros show as well as its first values whether the outputs depend on it.
        return kept.tensor if is_same(kept, kept.tensor) else torch.zeros_like(kept.tensor)
    return kept.clone() if isinstance(kept, Tensor) else mapped(kept, _restored)


def _total(tensor: Tensor) -> Tensor:
    return tensor.detach().nan_to_num(0, 0, 0).sum()


def is_same(kept: Any, now: Any, depth: int = 8) -> bool:
    """Compare by value, with NaN equal to itself in arrays. `depth` ends the search in objects that hold each other."""
    if isinstance(kept, _Large):
        return _is_alike(kept.tensor, now) and torch.equal(kept.total, _total(now))
    if kept is now or not depth:
        return kept is now
    if isinstance(kept, Tensor):
        return _is_alike(kept, now) and (torch.equal(kept, now) or torch.allclose(kept, now, 0, 0, equal_nan=True))
    if type(kept) is not type(now):
        return False
    if isinstance(kept, np.ndarray):
        return np.array_equal(kept, now, equal_nan=kept.dtype.kind == now.dtype.kind == "f")
    if _is_helper(kept):
        kept, now = vars(kept), vars(now)
    if isinstance(kept, dict):
        return kept.keys() == now.keys() and all(is_same(item, now[key], depth - 1) for key, item in kept.items())
    if isinstance(kept, _SEQUENCES):
        return len(kept) == len(now) and all(is_same(old, new, depth - 1) for old, new in zip(kept, now, strict=True))
    return isinstance(kept, int | float | str | bytes | set | np.generic) and bool(kept == now)


def _is_alike(kept: Tensor, now: Any) -> bool:
    return isinstance(now, Tensor) and (kept.shape, kept.dtype, kept.device) == (now.shape, now.dtype, now.device)


def _is_state(built: Any, now: Any, is_buffer: bool) -> bool:
    if isinstance(built, Tensor):
        return is_buffer and _is_alike(built, now)
    if type(now) is int:
        return type(built) is int and built in (0, 1)
    return type(now) is float and type(built) in (int, float)
