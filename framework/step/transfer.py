"""Getting batches to the device."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from framework.contracts import Batch
from framework.data.loading.batches import MicroBatch
from framework.utils import devices

_UPDATES_AHEAD = 3


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a batch or an output, with `function` applied to all that is no dict, list or tuple."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_leaves(item, function) for item in value))
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(item, function) for item in value)
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def to_device(value: Any, device: torch.device) -> Any:
    """Move every tensor in a batch or an output. A copy to a GPU does not block."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if leaf.device == device else devices.move(leaf, device)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(value, move)


def to_host(value: Any) -> Any:
    """Copy every tensor to the CPU, with one wait for the device."""
    copies = iter(devices.fetch(tensors_in(value)))
    return map_leaves(value, lambda leaf: next(copies) if isinstance(leaf, Tensor) else to_device(leaf, devices.CPU))


class Transfer:
    """On a GPU, this copies an update's batches on a stream of their own, while the update before still runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device) if devices.has_streams(device) else None
        self._queued: deque[torch.Event] = deque()
        self.overlaps = True

    def __call__(self, micro_batches: list[MicroBatch]) -> list[Batch]:
        batches = [micro_batch.batch for micro_batch in micro_batches]
        if self._stream is None:
            return [to_device(batch, self._device) for batch in batches]
        main = torch.accelerator.current_stream(self._device)
        # The host may run ahead, but not far: each update in the queue holds its batch in the GPU's memory.
        self._queued.append(main.record_event())
        if len(self._queued) > _UPDATES_AHEAD:
            self._queued.popleft().synchronize()
        if self.overlaps and any(tensor.is_cpu for tensor in tensors_in(batches)):
            with self._stream:
                batches = map_leaves(batches, lambda leaf: self._copy(leaf, main))
            main.wait_stream(self._stream)
        return [to_device(batch, self._device) for batch in batches]

    def _copy(self, leaf: Any, user: torch.Stream) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf
        copy = devices.move(leaf, self._device)
        copy.record_stream(user)
        return copy
