"""The shipped learning-rate schedule."""

import math
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupDecay(LRScheduler):
    """The rate rises linearly to its full value at update `warmup_updates`, then falls to `final_factor` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_updates: int | None = None,
        warmup_updates: NonNegativeInt = 0,
        decay: Literal["cosine", "linear", "none"] = "cosine",
        final_factor: NonNegativeFloat = 0.0,
    ) -> None:
        if total_updates is None and decay != "none":
            raise ValueError("a decay needs the run's length, which a stream does not tell. Set training.max_updates.")
        self.total_updates, self.warmup_updates = total_updates, warmup_updates
        self.decay, self.final_factor = decay, final_factor
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]

    def _factor(self, done: int) -> float:
        if done < self.warmup_updates:
            return (done + 1) / self.warmup_updates
        if self.decay == "none" or self.total_updates is None:
            return 1.0
        progress = min(1.0, (done - self.warmup_updates) / max(1, self.total_updates - self.warmup_updates))
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1 - progress
        return self.final_factor + (1 - self.final_factor) * remaining
