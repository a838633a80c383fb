"""One update: forward and backward over this rank's micro-batches, then the optimizer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.data.loading.batches import Batch, LocalBatch, MicroBatch
from framework.distributed.across_ranks import masked
from framework.distributed.backends.base import Backend
from framework.optim.optimizers import Optimization
from framework.step.loss_log import MicroBatchLoss
from framework.step.train_module import Sums, TrainModule
from framework.step.transfer import Transfer
from framework.utils.process_state import scratch_buffers
from framework.utils.seeding import key, seed_all

Scales = Mapping[str, Tensor | float]  # For each loss, its weight divided by its count over the whole update.


class UpdateStep:
    """Nothing here reads a value from the device, so the host never waits for the update in hand."""

    def __init__(
        self,
        train_module: TrainModule,
        wrapped: nn.Module,
        optimization: Optimization,
        backend: Backend,
        settings: Training,
    ) -> None:
        self._train_module, self._wrapped, self._optimization = train_module, wrapped, optimization
        self._backend, self._settings, self._device = backend, settings, backend.world.device
        self._transfer = Transfer(self._device)

    def run(self, update: int, local_batch: LocalBatch, before_step: Callable[[], None] | None) -> list[MicroBatchLoss]:
        batches = self._transfer(local_batch.micro_batches)
        real = [
            micro_batch for micro_batch in local_batch.micro_batches if not micro_batch.filler
        ]  # Fillers come last.
        counts = [
            self._train_module.counts(batch, len(micro_batch.indices))
            for micro_batch, batch in zip(real, batches, strict=False)
        ]
        sums = self._accumulate(update, local_batch.micro_batches, batches, self._scales(counts, local_batch.size))
        self._backend.finish_backward()
        # What callbacks and optimizers draw is the same on every rank.
        seed_all(key(self._settings.seed, "step", update), self._device)
        self._backend.step(lambda: self._apply(before_step))
        return [
            MicroBatchLoss(update, micro_batch.number, micro_batch.unread_ids, *totals)
            for micro_batch, *totals in zip(real, sums, counts, strict=False)
        ]

    def close(self) -> None:
        """Let go of what is held on the device."""

    def _accumulate(
        self, update: int, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> list[Sums]:
        self._optimization.clear_gradients()
        sums = []
        for turn, (micro_batch, batch) in enumerate(zip(micro_batches, batches, strict=True)):
            self._seed_pass(update, micro_batch)
            with ExitStack() as stack:
                if turn < len(batches) - 1:
                    stack.enter_context(self._backend.accumulating())
                if micro_batch.filler:
                    stack.enter_context(scratch_buffers(self._train_module))
                    stack.enter_context(masked(self._train_module))
                sums.append(self._pass(batch, dict.fromkeys(scales, 0.0) if micro_batch.filler else scales))
        return sums

    def _seed_pass(self, update: int, micro_batch: MicroBatch) -> None:
        seed_all(key(self._settings.seed, "forward", update, micro_batch.number), self._device)

    def _pass(self, batch: Batch, scales: Scales) -> Sums:
        sums: Sums
        loss, sums = self._wrapped(batch, self._device.type, scales)
        self._backend.backward(self._optimization.scaler.scale(loss))
        return sums

    def _apply(self, before_step: Callable[[], None] | None) -> None:
        if before_step or self._settings.clip_norm:
            self._optimization.unscale()
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._train_module.parameters(), self._settings.clip_norm)
        if before_step:
            before_step()
        self._optimization.step()

    def _scales(self, counts: list[dict[str, Any]], samples: int) -> Scales:
        weights, counted = self._train_module.loss_weights, self._train_module.counted
        scales: dict[str, Tensor | float] = {name: weight / samples for name, weight in weights.items()}
        if not counted:
            return scales
        totals = torch.stack([self._total([micro_batch[name] for micro_batch in counts]) for name in counted])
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
