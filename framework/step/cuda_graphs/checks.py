"""What a graph would freeze without a word, and how a replay is compared with eager code."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_COMPARED_AT_ONCE = 2**26  # Elements. Their differences are held until they are summed.


class ReplayMismatch(Exception):
    """A graph would not do what eager code does."""


@contextmanager
def refusing_hidden_changes(train_module: nn.Module, device: torch.device) -> Iterator[None]:
    """Watch one eager pass, and raise `ReplayMismatch` if it changes what a replay would not."""

    def generators() -> tuple[object, ...]:
        _, words, position, *_ = np.random.get_state()
        of_torch = None if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
        return random.getstate(), np.asarray(words).tobytes(), position, of_torch

    states, buffers = generators(), dict(train_module.named_buffers())
    try:
        yield
    finally:
        replaced = [name for name, buffer in buffers.items() if train_module.get_buffer(name) is not buffer]
        for name in replaced:
            owner, _, own_name = name.rpartition(".")
            # A cache that has grown stays.
            if getattr(train_module.get_buffer(name), "shape", None) == buffers[name].shape:
                setattr(train_module.get_submodule(owner), own_name, buffers[name])
    if replaced:
        raise ReplayMismatch(f"the buffer {replaced[0]} is replaced, and a graph needs it changed in place")
    if generators() != states:
        raise ReplayMismatch("the model draws random numbers on the CPU, which a graph would draw only once")


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies, and put their values back afterwards."""
    originals = list(tensors)
    copies = copies_of(originals)
    try:
        yield copies
    finally:
        with torch.no_grad():
            for original, copy in zip(originals, copies, strict=True):
                original.copy_(copy)


def copies_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copy the tensors on their device, since bringing a model's state to the host takes seconds."""
    return [tensor.detach().clone() for tensor in tensors]


def compare(
    what: str, replayed: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float, start: Sequence[Tensor] = ()
) -> None:
    """The two must agree within `tolerance` of the way that eager code went from `start`, or from zero."""
    if [tensor.shape for tensor in replayed] != [tensor.shape for tensor in eager]:
        raise ReplayMismatch(f"a replay and eager code give other {what}")
    if not eager:
        return
    gap, size = torch.stack([_distance(replayed, eager), _distance(eager, start)]).tolist()
    # An overflow in eager code, as fp16 meets while its scale settles, proves nothing.
    if np.isfinite(size) and not gap <= tolerance * size:
        raise ReplayMismatch(f"a replay's {what} differ from eager code's by {gap / (size or 1):.2g} of their size")


@torch.no_grad()
def _distance(ends: Sequence[Tensor], starts: Sequence[Tensor]) -> Tensor:
    """Return the norm of the differences, or of `ends` themselves if there are no `starts`."""
    norms, held, size = [], [], 0
    for number, end in enumerate(ends):
        held.append(_real(end) - _real(starts[number]) if starts else _real(end))
        size += end.numel()
        if size >= _COMPARED_AT_ONCE or number == len(ends) - 1:
            norms.append(nn.utils.get_total_norm(held))
            held, size = [], 0
    norm: Tensor = torch.stack(norms).norm()
    return norm


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
