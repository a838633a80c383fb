"""Joining the records of a batch's parts into the record that a step on the whole batch would have left.

A step does not say whether a number is a mean or a sum, nor along which axis a tensor has its samples. `Merger.learn`
finds that out from a few samples that were run both whole and in parts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.lightning.journal import Key, Record, is_numeric
from framework.training.attributes import is_same

LOSS: Key = ("loss",)
_NOISE = 10  # A random step may be off by this many times the spread among its repeats.

Trial = tuple[Record, list[Record]]  # It has the record of the whole, and those of its parts.


class UnlikeParts(Exception):
    """The parts' values cannot be joined, as tensors that are padded to different lengths cannot."""


@dataclass
class Merger:
    # By an event's key and the path inside its value: "mean", "sum", "each" item apart, or the axis of the samples.
    ways: dict[Key, str | int] = field(default_factory=dict)
    counts_targets: bool = False  # Whether the loss has a mean over tokens or over class weights.
    needs_whole: bool = False  # Whether the parts do not add up, so that batches are no longer cut.
    tried: set[Any] = field(default_factory=set)  # The switches and the sizes of graphs that a trial has covered.

    def merge(self, path: Key, parts: Sequence[Any], sizes: Sequence[int]) -> Any:
        first, way = parts[0], self.ways.get(path)
        if isinstance(first, dict) and all(isinstance(own, dict) and own.keys() == first.keys() for own in parts):
            return {key: self.merge((*path, key), [own[key] for own in parts], sizes) for key in first}
        if type(first) in (list, tuple) and all(type(own) is type(first) for own in parts):
            lengths = [len(own) for own in parts]
            if way == 0 or (way is None and type(first) is list and lengths == list(sizes)) or len(set(lengths)) > 1:
                return type(first)(item for own in parts for item in own)
            columns = enumerate(zip(*parts, strict=True))
            return type(first)(self.merge((*path, position), column, sizes) for position, column in columns)
        has_rows = getattr(first, "ndim", 0) > 0 and path[:2] != ("state", "add")
        if isinstance(way, int) or (way is None and has_rows):
            try:
                return (torch.cat if isinstance(first, Tensor) else np.concatenate)(list(parts), way or 0)
            except (RuntimeError, ValueError, TypeError):
                raise UnlikeParts from None
        if all(map(is_numeric, parts)) and len({getattr(own, "shape", ()) for own in parts}) == 1:
            differ = not all(is_same(own, first) for own in parts)
            if way is None and differ and min(sizes) > 1 and path[0] != "log" and not _adds_up(path, first):
                # The trial saw only zeros, as of right answers. A count leaves them by whole numbers.
                way = self.ways[path] = "mean" if any(_flat(own).frac().any() for own in parts) else "sum"
            if way == "sum" or (way is None and _adds_up(path, first)):
                return sum(parts[1:], first)
            if differ:
                return sum(own * (size / sum(sizes)) for own, size in zip(parts, sizes, strict=True))
        elif not all(is_same(own, first) for own in parts):
            raise UnlikeParts
        return first

    def learn(self, trials: Sequence[Trial], tolerance: float) -> list[Key]:
        """Return the paths of the numbers that are neither means nor sums. The trials differ in their random draws."""
        found: dict[Key, list[Tensor]] = defaultdict(list)
        for whole, records in trials:
            for key, value in whole.events.items():
                having = [record for record in records if key in record.events]
                shares = torch.tensor([record.samples for record in having], dtype=torch.float64)
                for path, own, parts in self._numbers(key, value, [record.events[key] for record in having]):
                    stacked = torch.stack([_flat(part) for part in parts])
                    found[path].append(torch.stack([_flat(own), shares / shares.sum() @ stacked, stacked.sum(0)]))
        unexplained = []
        for path, rows in found.items():
            table = torch.stack([row for row in rows if row.shape == rows[0].shape])
            whole_value, as_mean, as_sum = table.mean(0)
            errors = {"mean": float((as_mean - whole_value).norm()), "sum": float((as_sum - whole_value).norm())}
            if errors["mean"] != errors["sum"] and table.isfinite().all():
                way = self.ways[path] = min(errors, key=errors.__getitem__)
                spread = (table[:, 0].amax(0) - table[:, 0].amin(0)).norm()
                if errors[way] > tolerance * (whole_value.norm() + 0.01) + _NOISE * spread:
                    unexplained.append(path)
        return unexplained

    def _numbers(self, path: Key, whole: Any, parts: list[Any]) -> Iterator[tuple[Key, Any, list[Any]]]:
        """Note what has a row for each sample, and yield the numbers that have one shape in the whole and the parts."""
        if not parts or any(type(own) is not type(whole) for own in parts):
            return
        if isinstance(whole, dict):
            for key in (key for key in whole if all(key in own for own in parts)):
                yield from self._numbers((*path, key), whole[key], [own[key] for own in parts])
        elif type(whole) in (list, tuple):
            is_fixed = all(len(own) == len(whole) for own in parts)
            self.ways[path] = "each" if is_fixed else 0
            for position, item in enumerate(whole if is_fixed else ()):
                yield from self._numbers((*path, position), item, [own[position] for own in parts])
        elif all(getattr(own, "shape", ()) == getattr(whole, "shape", ()) for own in parts):
            if is_numeric(whole):
                yield path, whole, parts
        elif all(own.ndim == whole.ndim for own in parts):
            axes = (axis for axis, size in enumerate(whole.shape) if size == sum(own.shape[axis] for own in parts))
            self.ways[path] = next(axes, 0)


def _adds_up(path: Key, value: Any) -> bool:
    """The guess for a number that the trial did not show, or that was 0 in it."""
    if path[0] == "log" and path[-1] == 0:
        return bool(path[1].reduction == "sum")
    is_whole = not value.is_floating_point() if isinstance(value, Tensor) else np.asarray(value).dtype.kind in "iu"
    return is_whole or path[:2] == ("state", "add")


def _flat(value: Any) -> Tensor:
    return torch.as_tensor(value).detach().cpu().double().flatten()
