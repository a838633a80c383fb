"""What a module keeps beside its weights: lists of outputs, counters, buffers of its own, and torchmetrics' states."""

import copy
import io
import operator
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.lightning.classes import MODULE, is_subclass
from framework.training.attributes import (
    ABSENT,
    LARGEST_COPIED,
    LONGEST,
    buffers_of,
    is_only_attributes,
    is_same,
    mapped,
    restoring,
)

_LONGEST_SEARCHED = 64  # The items of a longer list are not looked into.
_NOT_STATE = {*vars(nn.Module()), "_hparams", "_hparams_initial", "_trainer"}
_PLAIN = Tensor | np.ndarray | np.generic | int | float | str | bytes | None
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random

Path = tuple[Any, ...]  # A holder's name, an attribute's, and then keys and positions inside it.


class Change(NamedTuple):
    kind: Literal["set", "add", "extend", "delete"]
    path: Path
    value: Any
    before: Any = ABSENT


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._package = module, type(module).__module__.partition(".")[0]
        self.holders: dict[str, dict[str, Any]] = {}
        self.metrics: dict[str, Any] = {}  # With collections of them.
        self._built: dict[str, dict[str, Any]] = {}
        self.find_parts()

    def find_parts(self) -> None:
        """A hook may have made new metrics."""
        modules = dict(self._module.named_modules())
        for name, own in list(modules.items()):
            if is_subclass(type(own), MODULE):
                self.holders |= {name: vars(own), f"{name}:buffers": buffers_of(own)}
                if isinstance(own.hparams, dict):
                    self.holders[f"{name}:hparams"] = own.hparams
                for key, value in _attributes(vars(own)).items():
                    modules |= _metrics_in(value, f"{name}.{key}")
        self.metrics = {name: own for name, own in modules.items() if is_metric(own)}
        for metric in self.metrics.values():
            metric.distributed_available_fn = _has_no_other_ranks  # Each rank has seen every sample.

    @contextmanager
    def on_copies(self) -> Iterator[list[Change]]:
        """Let a step work on copies. Afterwards the state is as it was, and the list has the attributes' changes."""
        metrics = [vars(metric) for metric in self.metrics.values()]
        before = {name: _attributes(holder) for name, holder in self.holders.items()}
        with restoring([*self.holders.values(), *metrics]):
            for name, holder in self.holders.items():
                holder.update({key: self._copied(value) for key, value in before[name].items()})
            for holder in metrics:
                for key in holder.keys() & {*holder.get("_defaults", ()), "_groups"}:
                    value = holder[key]
                    holder[key] = value.clone() if isinstance(value, Tensor) else self._copied(value)
            changes: list[Change] = []
            yield changes
            for name, holder in self.holders.items():
                changes += self._differences((name,), before[name], _attributes(holder), is_holder=True)

    def apply(self, change: Change) -> None:
        name, *inner, last = change.path
        holder: Any = self.holders[name]
        for key in inner:
            holder = self._entries(holder[key])
        if change.kind == "extend":
            holder[last].extend(change.value)
        elif change.kind == "add":
            holder[last] = (holder.get(last, 0) if isinstance(holder, dict) else holder[last]) + change.value
        elif change.kind == "delete":
            del holder[last]
        else:
            holder[last] = change.value

    @contextmanager
    def starting(self) -> Iterator[None]:
        """A checkpoint holds every small buffer, what changes later, and what changes here, as it does in a resume."""
        holders = {name: own for name, own in self._all_holders().items() if not name.endswith(":buffers")}
        for name, holder in holders.items():
            self._built[name] = {key: self._copied(value) for key, value in _attributes(holder).items()}
        yield
        for name, holder in holders.items():
            for change in list(self._differences((), self._built[name], _attributes(holder))):
                self._built[name].pop(change.path[0], None)
        self.find_parts()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        state = {}
        for name, holder in self._all_holders().items():
            built = self._built.get(name, {})
            state[name] = {
                key: dict(value) if isinstance(value, dict) else value  # A defaultdict may hold a lambda.
                for key, value in _attributes(holder).items()
                if isinstance(value, _GENERATORS)
                or (any(self._differences((), built.get(key, ABSENT), value)) and self._is_data(value))
                if not (name.endswith(":buffers") and value is not None and value.numel() > LARGEST_COPIED)
            }
        return state

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        holders = self._all_holders()
        for name in saved.keys() & holders.keys():
            for key, value in saved[name].items():
                if isinstance(value, dict) and isinstance(own := holders[name].get(key), dict):
                    own.clear()
                    dict.update(own, value)
                else:
                    holders[name][key] = value

    def _all_holders(self) -> dict[str, dict[str, Any]]:
        return self.holders | {f"{name}:metric": vars(metric) for name, metric in self.metrics.items()}

    def _is_helper(self, value: Any) -> bool:
        """An object such as a running mean. One from another package must hold only data. A dataset is none."""
        kind: Any = type(value)
        methods = ("__getitem__", "__iter__", "__getattr__", "state_dict")
        if not is_only_attributes(value) or any(hasattr(kind, name) for name in methods):
            return False
        is_own = kind.__module__.partition(".")[0] == self._package
        return is_own or all(isinstance(own, _PLAIN | list | tuple | dict | deque) for own in vars(value).values())

    def _entries(self, value: Any) -> Any:
        return vars(value) if self._is_helper(value) else value

    def _copied(self, value: Any, depth: int = 4) -> Any:
        """A large value is taken for a constant, such as a vocabulary, since each step would have to copy it."""
        if isinstance(value, Tensor):
            is_small = type(value) is Tensor and value.layout == torch.strided and value.numel() <= LARGEST_COPIED
            return value.clone() if is_small and not value.requires_grad else value
        if type(value) is list and (not depth or len(value) > _LONGEST_SEARCHED):
            return list(value)
        if depth and (type(value) is list or (isinstance(value, dict) and len(value) <= LONGEST)):
            return mapped(value, lambda item: self._copied(item, depth - 1))
        if depth and self._is_helper(value):
            twin = copy.copy(value)
            vars(twin).update(self._copied(vars(value), depth))
            return twin
        is_small = isinstance(value, np.ndarray) and value.size <= LARGEST_COPIED and value.dtype != object
        return copy.copy(value) if is_small or isinstance(value, deque | set) else value

    def _differences(self, path: Path, before: Any, now: Any, is_holder: bool = False) -> Iterator[Change]:
        if before is now:
            return
        is_alike = type(before) is type(now)
        if is_alike and (isinstance(now, dict) or self._is_helper(now)):
            before, now = self._entries(before), self._entries(now)
            yield from (Change("delete", (*path, key), None) for key in before if key not in now)
            for key, item in now.items():
                if key not in before and not is_holder and type(item) in (int, float):  # As in a Counter.
                    yield Change("set", (*path, key), item, 0)
                else:
                    yield from self._differences((*path, key), before.get(key, ABSENT), item)
        elif is_alike and type(now) is list and len(now) >= len(before):
            if not all(map(operator.is_, before, now)):
                for position, (old, item) in enumerate(zip(before, now, strict=False)):
                    yield from self._differences((*path, position), old, item)
            if len(now) > len(before):
                yield Change("extend", path, now[len(before) :])
        elif not is_same(before, now):
            yield Change("set", path, now, before)

    def _is_data(self, value: Any, depth: int = 6) -> bool:
        """Anything else, such as an open file, is made again by the hooks that a resume calls."""
        if self._is_helper(value) or isinstance(value, dict):
            return depth > 0 and all(self._is_data(item, depth - 1) for item in self._entries(value).values())
        if isinstance(value, list | tuple | set | deque):
            return depth > 0 and all(self._is_data(item, depth - 1) for item in value)
        return isinstance(value, _PLAIN) and not isinstance(value, nn.Parameter)


def is_metric(value: Any) -> bool:
    """Whether it is a torchmetrics object, or a collection of them."""
    from torchmetrics import Metric, MetricCollection  # It takes seconds, which only Lightning's users have paid.

    return isinstance(value, Metric | MetricCollection)


def to_bytes(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def from_bytes(content: bytes, device: torch.device) -> Any:
    """Read what a rank of this job or its own checkpoint wrote. A tensor that was on the CPU stays there."""

    def place(storage: Any, location: str) -> Any:
        return torch.serialization.default_restore_location(storage, "cpu" if location == "cpu" else str(device))

    return torch.load(io.BytesIO(content), map_location=place, weights_only=False)


def _attributes(holder: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in holder.items() if key not in _NOT_STATE}


def _metrics_in(value: Any, name: str) -> dict[str, nn.Module]:
    """Find the metrics in a plain list or dict, where torch does not look."""
    if not isinstance(value, dict | list) or len(value) > _LONGEST_SEARCHED:
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    metrics = {f"{name}.{key}": item for key, item in items if is_metric(item)}
    return {inner: own for key, item in metrics.items() for inner, own in item.named_modules(prefix=key)}


def _has_no_other_ranks() -> bool:
    return False
