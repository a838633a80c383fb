"""One update: forward and backward over this rank's pieces, then the optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.data.randomness import key, seed_all
from framework.data.shares import Share
from framework.distributed.backends.base import Backend
from framework.distributed.process_state import scratch_buffers
from framework.distributed.sync_batchnorm import uncounted
from framework.training.learner import Learner, to_device
from framework.training.loss_log import PieceLoss
from framework.training.optimization import Optimization


@dataclass
class UpdateStep:
    """Nothing here reads a value from the device, so the host never waits for it."""

    learner: Learner
    wrapped: nn.Module
    optimization: Optimization
    backend: Backend
    settings: Training

    def run(self, update: int, share: Share, before_step: Callable[[], None] | None) -> list[PieceLoss]:
        self.optimization.optimizer.zero_grad()
        losses = self._accumulate(update, share)
        self.backend.finish_backward()
        # What callbacks and optimizers draw is the same on every rank.
        seed_all(key(self.settings.seed, "step", update), self.backend.world.device)
        if before_step or self.settings.clip_norm:
            self.optimization.unscale()
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.learner.parameters(), self.settings.clip_norm)
        if before_step:
            before_step()
        self.optimization.step()
        return losses

    def _accumulate(self, update: int, share: Share) -> list[PieceLoss]:
        device = self.backend.world.device
        batches = [to_device(piece.batch, device) for piece in share.pieces]
        real = [(piece, batch) for piece, batch in zip(share.pieces, batches, strict=True) if not piece.filler]
        counts = [self.learner.counts(batch, len(piece.indices)) for piece, batch in real]
        scales = self._scales(counts, share.size)
        losses = []
        for turn, (piece, batch) in enumerate(zip(share.pieces, batches, strict=True)):
            seed_all(key(self.settings.seed, "forward", update, piece.number), device)
            with ExitStack() as stack:
                if turn < len(batches) - 1:
                    stack.enter_context(self.backend.accumulating())
                if piece.filler:
                    stack.enter_context(scratch_buffers(self.learner))
                    stack.enter_context(uncounted(self.learner))
                loss, sums = self.wrapped(batch, device.type, dict.fromkeys(scales, 0.0) if piece.filler else scales)
                self.optimization.backward(loss)
            if not piece.filler:
                losses.append(PieceLoss(update, piece.number, piece.ids, sums, counts[turn]))
        return losses

    def _scales(self, counts: list[dict[str, Any]], samples: int) -> dict[str, Tensor | float]:
        """For each loss, its weight divided by its count over the whole update."""
        weights = self.learner.loss_weights
        scales: dict[str, Tensor | float] = {name: weight / samples for name, weight in weights.items()}
        if counted := [name for name, loss in self.learner.losses.items() if hasattr(loss, "count")]:
            totals = torch.zeros(len(counted), device=self.backend.world.device)
            for index, name in enumerate(counted):
                for piece in counts:
                    totals[index].add_(piece[name])
            self.backend.all_reduce(totals)
            inverses = torch.where(totals > 0, 1 / totals, 0)  # With every target masked, there is nothing to learn.
            scales |= {name: inverses[index] * weights[name] for index, name in enumerate(counted)}
        return scales
