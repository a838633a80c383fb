"""What a graph would freeze without a word, and how a replay is compared with eager code."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn


class Unfaithful(Exception):
    """A graph would not do what eager code does."""


@contextmanager
def refusing_hidden_changes(train_module: nn.Module, device: torch.device) -> Iterator[None]:
    """Around one eager pass."""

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
            if (
                getattr(train_module.get_buffer(name), "shape", None) == buffers[name].shape
            ):  # A cache that has grown stays.
                setattr(train_module.get_submodule(owner), own_name, buffers[name])
    if replaced:
        raise Unfaithful(f"the buffer {replaced[0]} is replaced, and a graph needs it changed in place")
    if generators() != states:
        raise Unfaithful("the model draws random numbers on the CPU, which a graph would draw only once")


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies on the host, and put their values back afterwards."""
    originals = list(tensors)
    copies = on_host(originals)
    try:
        yield copies
    finally:
        with torch.no_grad():
            for original, copy in zip(originals, copies, strict=True):
                original.copy_(copy)


def on_host(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors if tensor is not None]


def compare(
    what: str, replayed: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float, start: Sequence[Tensor] = ()
) -> None:
    """The two must agree within `tolerance` of the way that eager code went from `start`, or from zero."""
    if [tensor.shape for tensor in replayed] != [tensor.shape for tensor in eager]:
        raise Unfaithful(f"a replay and eager code give other {what}")
    gap = _norm(lambda ours, theirs: ours - theirs, replayed, eager)
    size = _norm(lambda end, begin: end - begin, eager, start) if start else _norm(lambda end: end, eager)
    # An overflow in eager code, as fp16 meets while its scale settles, proves nothing.
    if np.isfinite(size) and not gap <= tolerance * size:
        raise Unfaithful(f"a replay's {what} differ from eager code's by {gap / (size or 1):.2g} of their size")


def _norm(combine: Callable[..., Tensor], *columns: Sequence[Tensor]) -> float:
    rows = zip(*columns, strict=True)
    return float(np.linalg.norm([float(combine(*(_real(item) for item in row)).norm()) for row in rows]))


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).cpu().float()
