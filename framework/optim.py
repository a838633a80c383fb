"""Parameter groups, and the shipped learning-rate schedule."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.errors import ConfigError, suggest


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


def parameter_groups(
    model: nn.Module, losses: nn.Module, rates: Mapping[str, float], no_decay: bool
) -> list[dict[str, Any]]:
    """One group for each pair of rate and decay. The group with the optimizer's own settings, if any, is first."""
    known = {name for name, _ in (*model.named_modules(), *model.named_parameters())} - {""}
    for name in rates.keys() - known:
        raise ConfigError(f"parameter_groups.lr.{name}: the model has no such submodule. {suggest(name, known)}")
    in_norms = {
        id(p) for module in model.modules() if "Norm" in type(module).__name__ for p in module.parameters(False)
    }
    groups: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for name, parameter in (*model.named_parameters(), *(("", parameter) for parameter in losses.parameters())):
        owner = max((prefix for prefix in rates if f"{name}.".startswith(f"{prefix}.")), key=len, default="")
        exempt = no_decay and (parameter.dim() <= 1 or id(parameter) in in_norms)
        groups.setdefault((owner, exempt), []).append(parameter)
    return [
        {"params": members} | ({"lr": rates[owner]} if owner else {}) | ({"weight_decay": 0.0} if exempt else {})
        for (owner, exempt), members in sorted(groups.items(), key=lambda item: item[0])
    ]
