"""Noticing and undoing what a step writes to weights and to layers' buffers, which no record holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.distributed.backends.base import Backend
from framework.step.transfer import to_host
from framework.training.attributes import LARGEST_COPIED, is_same, unsaved_buffers


@contextmanager
def undoing_writes(module: nn.Module) -> Iterator[list[str]]:
    """Afterwards the list names the weights that were written. Values are compared, since `.data` leaves no mark."""
    weights = {name: own for name, own in module.named_parameters() if not nn.parameter.is_lazy(own)}
    kept = {name: (own.data, own.detach().to("cpu", copy=True)) for name, own in weights.items() if not own.is_meta}
    written: list[str] = []
    try:
        yield written
    finally:
        for name, (memory, values) in kept.items():
            if weights[name].data_ptr() != memory.data_ptr() or not is_same(values, memory.cpu()):
                weights[name].data = memory.copy_(values)
                written.append(name)


def changed_buffers(module: nn.Module, before: dict[str, torch.Tensor]) -> list[str]:
    """An unsaved buffer that is new or has another shape is a cache, and does not count."""
    changed = []
    for name, now in module.named_buffers():
        owner, _, key = name.rpartition(".")
        is_saved = key not in unsaved_buffers(module.get_submodule(owner))
        if (is_saved or (name in before and before[name].shape == now.shape)) and not is_same(before.get(name), now):
            changed.append(name)
    return changed


def share_unsaved_buffers(module: nn.Module, backend: Backend) -> None:
    """A filler's pass changes no buffer, and the engine sends rank 0's only if the state dict has them."""
    own = {
        (name, key): buffer
        for name, layer in module.named_modules()
        for key, buffer in layer.named_buffers(recurse=False)
        if key in unsaved_buffers(layer) and buffer.numel() <= LARGEST_COPIED
    }
    for place, values in backend.share(to_host(own), 0).items():
        if backend.world.rank and place in own and own[place].shape == values.shape:
            setattr(module.get_submodule(place[0]), place[1], values.to(own[place].device))
