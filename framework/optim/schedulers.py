"""The shipped learning-rate schedule."""

import math
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_LONGEST_WARMUP = 100


def warmup_length(steps: int | None) -> int:
    """What `auto` becomes: a tenth of the run, up to a limit. A stream may not tell how long the run is."""
    return _LONGEST_WARMUP if steps is None else min(_LONGEST_WARMUP, math.ceil(steps / 10))


class WarmupDecay(LRScheduler):
    """Raises the learning rate linearly to its full value, and then lowers it until the end of the run.

    Args:
        optimizer: The optimizer. Lockstep fills it in.
        total_updates: The length of the run. Lockstep fills it in.
        warmup_updates: The update at which the rate is full. `auto` is a tenth of the run, and at most 100.
        decay: The shape of the decline.
        final_factor: The share of the full rate that is left at the end.
        keeps_changes: Whether the schedule goes on from a rate that a callback has set, as torch's `StepLR` does.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_updates: int | None = None,
        warmup_updates: NonNegativeInt | Literal["auto"] = 0,
        decay: Literal["cosine", "linear", "none"] = "cosine",
        final_factor: NonNegativeFloat = 0.0,
        keeps_changes: bool = True,
    ) -> None:
        if total_updates is None and decay != "none":
            raise ValueError("a decay needs the run's length, which a stream does not tell. Set training.max_updates.")
        self.total_updates = total_updates
        self.warmup_updates = warmup_length(total_updates) if warmup_updates == "auto" else warmup_updates
        self.decay, self.final_factor, self.keeps_changes = decay, final_factor, keeps_changes
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        if self.keeps_changes and self.last_epoch > 0 and (factor := self._factor(self.last_epoch - 1)):
            for index, (group, base) in enumerate(zip(self.optimizer.param_groups, self.base_lrs, strict=False)):
                # A rate that is a tensor may lie on a device, and reading it would make the host wait.
                if not isinstance(group["lr"], Tensor) and not math.isclose(group["lr"], base * factor):
                    self.base_lrs[index] = group["lr"] / factor
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]

    def _factor(self, done: int) -> float:
        if done < self.warmup_updates:
            return (done + 1) / self.warmup_updates
        if self.decay == "none" or self.total_updates is None:
            return 1.0
        progress = min(1.0, (done - self.warmup_updates) / max(1, self.total_updates - self.warmup_updates))
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1 - progress
        return self.final_factor + (1 - self.final_factor) * remaining
