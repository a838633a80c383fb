"""Clipping gradients by their norm, also where torch cannot take them as one list."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def clip_gradients(parameters: Sequence[Tensor], limit: float) -> None:
    with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
    kinds = {(type(parameter.grad), parameter.grad.layout) for parameter in with_gradients}  # type: ignore[union-attr]
    if len(kinds) <= 1 and all(layout == torch.strided for _, layout in kinds):
        nn.utils.clip_grad_norm_(with_gradients, limit)
        return
    # Sparse ones, or sharded ones beside whole ones.
    gradients: list[Tensor] = [parameter.grad for parameter in with_gradients]  # type: ignore[misc]
    norms = [torch.linalg.vector_norm(item.coalesce().values() if item.is_sparse else item) for item in gradients]
    total = torch.stack([norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]).norm()
    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
