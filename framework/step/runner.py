"""One update: forward and backward over this rank's pieces, then the optimizer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.data.loading.batches import Batch, Piece, Share
from framework.distributed.across_ranks import uncounted
from framework.distributed.backends.base import Backend
from framework.optim.optimizers import Optimization
from framework.step.loss_log import PieceLoss
from framework.step.train_module import Learner, Sums
from framework.step.transfer import Transfer
from framework.utils.process_state import scratch_buffers
from framework.utils.seeding import key, seed_all

Scales = Mapping[str, Tensor | float]  # For each loss, its weight divided by its count over the whole update.


class UpdateStep:
    """Nothing here reads a value from the device, so the host never waits for the update in hand."""

    def __init__(
        self, learner: Learner, wrapped: nn.Module, optimization: Optimization, backend: Backend, settings: Training
    ) -> None:
        self._learner, self._wrapped, self._optimization = learner, wrapped, optimization
        self._backend, self._settings, self._device = backend, settings, backend.world.device
        self._transfer = Transfer(self._device)

    def run(self, update: int, share: Share, before_step: Callable[[], None] | None) -> list[PieceLoss]:
        batches = self._transfer(share.pieces)
        real = [piece for piece in share.pieces if not piece.filler]  # Fillers come last.
        counts = [self._learner.counts(batch, len(piece.indices)) for piece, batch in zip(real, batches, strict=False)]
        sums = self._accumulate(update, share.pieces, batches, self._scales(counts, share.size))
        self._backend.finish_backward()
        # What callbacks and optimizers draw is the same on every rank.
        seed_all(key(self._settings.seed, "step", update), self._device)
        self._backend.step(lambda: self._apply(before_step))
        return [
            PieceLoss(update, piece.number, piece.unread_ids, *totals)
            for piece, *totals in zip(real, sums, counts, strict=False)
        ]

    def close(self) -> None:
        """Let go of what is held on the device."""

    def _accumulate(self, update: int, pieces: list[Piece], batches: list[Batch], scales: Scales) -> list[Sums]:
        self._optimization.clear_gradients()
        sums = []
        for turn, (piece, batch) in enumerate(zip(pieces, batches, strict=True)):
            self._seed_pass(update, piece)
            with ExitStack() as stack:
                if turn < len(batches) - 1:
                    stack.enter_context(self._backend.accumulating())
                if piece.filler:
                    stack.enter_context(scratch_buffers(self._learner))
                    stack.enter_context(uncounted(self._learner))
                sums.append(self._pass(batch, dict.fromkeys(scales, 0.0) if piece.filler else scales))
        return sums

    def _seed_pass(self, update: int, piece: Piece) -> None:
        seed_all(key(self._settings.seed, "forward", update, piece.number), self._device)

    def _pass(self, batch: Batch, scales: Scales) -> Sums:
        sums: Sums
        loss, sums = self._wrapped(batch, self._device.type, scales)
        self._backend.backward(self._optimization.scaler.scale(loss))
        return sums

    def _apply(self, before_step: Callable[[], None] | None) -> None:
        if before_step or self._settings.clip_norm:
            self._optimization.unscale()
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._learner.parameters(), self._settings.clip_norm)
        if before_step:
            before_step()
        self._optimization.step()

    def _scales(self, counts: list[dict[str, Any]], samples: int) -> Scales:
        weights, counted = self._learner.loss_weights, self._learner.counted
        scales: dict[str, Tensor | float] = {name: weight / samples for name, weight in weights.items()}
        if not counted:
            return scales
        totals = torch.stack([self._total([piece[name] for piece in counts]) for name in counted])
        self._backend.all_reduce(totals)
        inverses = totals.reciprocal_().nan_to_num_(posinf=0)  # With every target masked, there is nothing to learn.
        for name, inverse in zip(counted, inverses.unbind(), strict=True):
            scales[name] = inverse if weights[name] == 1 else inverse * weights[name]
        return scales

    def _total(self, counts: list[Any]) -> Tensor:
        total = sum(counts[1:], counts[0]) if counts else 0
        if isinstance(total, Tensor):
            return total.to(self._device, torch.float32).reshape(())
        return torch.full((), float(total), dtype=torch.float32, device=self._device)
