"""The update of an optimizer that asks for the loss and its gradients several times, as LBFGS does."""

import torch
from torch import Tensor

from framework.data.loading.batches import LocalBatch
from framework.step.logged import is_logged
from framework.step.loss_log import MicroBatchLoss
from framework.step.runner import BeforeStep, StepRunner
from framework.step.train_module import loss_name


class ClosureRunner(StepRunner):
    def run(self, update: int, local_batch: LocalBatch, before_step: BeforeStep) -> list[MicroBatchLoss]:
        """Every call draws the same dropout, so the optimizer sees one function. The first call's loss is logged."""
        batches, weights = self.batches_of(update, local_batch), self.train_module.loss_weights
        ((name, item),) = self.optimizers.named.items()
        calls: list[list[MicroBatchLoss]] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            calls.append(losses := self.backward(update, local_batch, batches, weights))
            if len(calls) == 1:
                self._measure_gradients(name)
            self.optimizers.clip(name)
            if before_step:
                before_step(name)
            scales = self._scales(weights, [loss.counts for loss in losses], local_batch.size)
            total = torch.zeros((), device=self._device)
            rows = [total.clone() if self.order else total for _ in losses]
            for row, loss in zip(rows, losses, strict=True):
                for key, value in loss.sums.items():
                    if not is_logged(key):
                        row += value * scales[loss_name(key)]
            if self.order:
                return self.order.table(rows, total).sum()
            self.backend.all_reduce(total)
            return total

        self.on_step()
        self.backend.step(lambda: item.optimizer.step(closure))  # type: ignore[arg-type]
        if self.tally:
            self.tally.keep_first_call()
        return calls[0] if calls else []
