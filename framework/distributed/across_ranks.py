"""What modules share that need the other ranks' samples in the middle of a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

AllReduce = Callable[[Tensor], None]


@dataclass(frozen=True)
class RankGroup:
    """The ranks that hold one batch between them."""

    all_reduce: AllReduce
    rank: int
    size: int
    rows_per_rank: int  # At most.

    def all_gather(self, rows: Tensor) -> Tensor:
        """Keeps gradients. Each rank writes its rows into a zero-padded global batch, and an all-reduce sums them."""
        before, after = self.rank * self.rows_per_rank, (self.size - self.rank) * self.rows_per_rank - len(rows)
        return SumOverRanks.apply(nn.functional.pad(rows, (0, 0, before, after)), self.all_reduce)


class AcrossRanks:
    """A mixin. Such a module sees the whole batch only if no rank has more than one micro-batch of it."""

    counts = True  # False during a filler, whose samples belong to no batch.
    group: RankGroup | None = None  # None on a single rank.

    def connect(self, group: RankGroup) -> None:
        self.group = group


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
