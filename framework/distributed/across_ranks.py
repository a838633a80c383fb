"""What modules share that need the other ranks' samples in the middle of a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

AllReduce = Callable[[Tensor], None]


class AcrossRanks:
    """A mixin. Such a module sees the whole batch only if no rank has more than one micro-batch of it."""

    counts = True  # False during a filler, whose samples belong to no batch.


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, all_reduce: AllReduce) -> Tensor:
        context.all_reduce = all_reduce
        total = local.clone()
        all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        context.all_reduce(total)
        return total, None


@contextmanager
def masked(model: nn.Module) -> Iterator[None]:
    """Mask this rank's samples out of what spans the ranks."""
    parts = [module for module in model.modules() if isinstance(module, AcrossRanks)]
    for part in parts:
        part.counts = False
    try:
        yield
    finally:
        for part in parts:
            part.counts = True
