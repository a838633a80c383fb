"""The first pass over a rank's micro-batches, which a contrastive loss needs where there are several."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from framework.data.loading.batches import MicroBatch
from framework.distributed.across_ranks import masked
from framework.distributed.fixed_order import FixedOrder
from framework.losses.gradient_cache import GradientCache, OrderedCache, WholeUpdateLoss
from framework.step.train_module import TrainModule
from framework.utils.process_state import scratch_buffers


def pair_losses(
    root: TrainModule, micro_batches: Sequence[MicroBatch], names: Collection[str], order: FixedOrder | None
) -> list[WholeUpdateLoss]:
    """Return the losses that need two passes over these micro-batches."""
    if (order.leaves if order else len(micro_batches)) == 1:
        return []
    losses = root.losses_for(micro_batches[0].task).items()
    return [loss for name, loss in losses if name in names and isinstance(loss, WholeUpdateLoss)]


@contextmanager
def after_first_pass(
    root: TrainModule,
    losses: Sequence[WholeUpdateLoss],
    micro_batches: Sequence[MicroBatch],
    run: Callable[[int], object],
    order: FixedOrder | None,
) -> Iterator[None]:
    """`run` makes the forward pass of the micro-batch at a position, with the draws that the second will have."""
    passes = len(micro_batches)
    caches = [
        OrderedCache(loss.compare, order, passes) if order else GradientCache(loss.compare, loss.group, passes)
        for loss in losses
    ]
    try:
        for loss, cache in zip(losses, caches, strict=True):
            loss.gradient_cache = cache
        with torch.no_grad(), scratch_buffers(root):
            for turn, micro_batch in enumerate(micro_batches):
                with (
                    masked(root) if micro_batch.filler else nullcontext(),
                    scratch_buffers(root) if order else nullcontext(),
                ):
                    run(turn)
        for cache in caches:
            cache.complete(with_gradients=torch.is_grad_enabled())
        yield
    finally:
        for loss in losses:
            loss.gradient_cache = None
