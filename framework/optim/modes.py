"""Optimizers with `train()` and `eval()`, as schedule-free ones have: `eval()` puts other weights in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    return [item for item in optimizers if all(callable(getattr(item, name, None)) for name in ("train", "eval"))]


@torch.no_grad()
def evaluation_weights(model: nn.Module, optimizers: Iterable[Any]) -> dict[str, Tensor]:
    """Switching back would round, and the result would then depend on how often a run saves."""
    if not (switching := with_modes(optimizers)):
        return {}
    before = {p: p.clone() for item in switching for group in item.param_groups for p in group["params"]}
    for optimizer in switching:
        optimizer.eval()
    found = {name: p.clone() for name, p in model.named_parameters(remove_duplicate=False) if p in before}
    for optimizer in switching:
        optimizer.train()
    for parameter, values in before.items():
        parameter.copy_(values)
    return found
