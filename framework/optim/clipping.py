"""Clipping gradients by their norm, also where torch cannot take them as one list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def clip_gradients(parameters: Sequence[Tensor], limit: float) -> None:
    with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
    gradients: list[Any] = [parameter.grad for parameter in with_gradients]
    kinds = {(getattr(gradient, "device_mesh", None), type(gradient), gradient.layout) for gradient in gradients}
    if len(kinds) <= 1 and all(layout == torch.strided for *_, layout in kinds):
        nn.utils.clip_grad_norm_(with_gradients, limit)
        return
    # Sparse ones, or some that are sharded otherwise than the rest. Each way of sharding costs one collective.
    alike: dict[Any, list[Tensor]] = {}
    for item in gradients:
        layout = getattr(item, "device_mesh", None), getattr(item, "placements", None)
        alike.setdefault(layout, []).append(item.coalesce().values() if item.is_sparse else item)
    norms = [nn.utils.get_total_norm(own) for own in alike.values()]
    total = torch.stack([norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]).norm()
    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
