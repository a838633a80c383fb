"""Clipping gradients by their norm, also where torch cannot take them as one list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def clip_gradients(parameters: Sequence[Tensor], limit: float) -> None:
    with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
    gradients: list[Any] = [parameter.grad for parameter in with_gradients]
    kinds = {(_sharding(gradient), type(gradient), gradient.layout) for gradient in gradients}
    if len(kinds) <= 1 and all(layout == torch.strided for *_, layout in kinds):
        nn.utils.clip_grad_norm_(with_gradients, limit)
        return
    # Sparse ones, or some that are sharded otherwise than the rest.
    factor = (limit / (gradient_norm(gradients) + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)


def gradient_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Return the norm of all gradients together. Each way of sharding costs one collective."""
    alike: dict[Any, list[Tensor]] = {}
    for item in gradients:
        alike.setdefault(_sharding(item), []).append(item.coalesce().values() if item.is_sparse else item)
    total: Tensor = torch.stack([_norm(own, *sharding) for sharding, own in alike.items()]).norm()
    return total


def _sharding(gradient: Tensor) -> tuple[Any, Any]:
    return getattr(gradient, "device_mesh", None), getattr(gradient, "placements", None)


def _norm(gradients: list[Any], mesh: Any, placements: Any) -> Tensor:
    """Work from the local shards, since on a mesh of two dimensions torch's own way warns on every rank."""
    if mesh is None:
        return nn.utils.get_total_norm(gradients)
    square = nn.utils.get_total_norm([gradient.to_local() for gradient in gradients]).float().square()
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(square, group=mesh.get_group(axis))
    return square.sqrt()
