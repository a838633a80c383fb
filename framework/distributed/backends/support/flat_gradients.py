"""Summing gradients over the ranks in one micro-batch, after the backward pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", False) is True for module in model.modules())


class FlatGradients:
    """One buffer for each type of gradient. Its tail says which parameters were used, so one all-reduce does all."""

    def __init__(self, parameters: Iterable[Tensor], spare: int = 0) -> None:
        """`spare` is room for other numbers, which are then summed at no further wait."""
        self.parameters = list(parameters)
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for parameter in self.parameters:
            by_type.setdefault(parameter.dtype, []).append(parameter)
        self._buffers = {dtype: _Buffer(own, spare if dtype == torch.float32 else 0) for dtype, own in by_type.items()}

    def sum(self, all_reduce: Callable[[Tensor], None], numbers: list[float], device: torch.device) -> list[float]:
        """A parameter that no rank used keeps no gradient, so the optimizer leaves it alone, as on one rank."""
        carrier = self._buffers.get(torch.float32) if numbers else None
        if carrier:
            carrier.spare[: len(numbers)] = numbers if device.type == "cpu" else torch.tensor(numbers)
        for buffer in self._buffers.values():
            buffer.sum(all_reduce)
        if carrier:
            return list(carrier.spare[: len(numbers)].tolist())
        if not numbers:
            return []
        all_reduce(summed := torch.tensor(numbers, dtype=torch.float32, device=device))
        return summed.tolist()


class _Buffer:
    _ALIGNMENT = 8  # Elements. Fused kernels on a GPU are slower on a tensor that starts off a boundary.

    def __init__(self, parameters: list[Tensor], spare: int) -> None:
        self._parameters = parameters
        sizes = [-(-parameter.numel() // self._ALIGNMENT) * self._ALIGNMENT for parameter in parameters]
        self._flat = parameters[0].detach().new_zeros(sum(sizes) + len(parameters) + spare)
        *parts, self._used, tail = self._flat.split([*sizes, len(parameters), spare])
        self.spare: Any = tail.numpy() if spare and tail.is_cpu else tail  # NumPy is quicker with a few numbers.
        # Fused optimizers need a gradient to be laid out like its parameter.
        self._views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]

    def sum(self, all_reduce: Callable[[Tensor], None]) -> None:
        self._used.fill_(1)
        gradients = [parameter.grad for parameter in self._parameters]
        present = [(view, own.to_dense()) for view, own in zip(self._views, gradients, strict=True) if own is not None]
        if present:
            torch._foreach_copy_(*map(list, zip(*present, strict=True)))  # type: ignore[arg-type]
        if unused := [number for number, gradient in enumerate(gradients) if gradient is None]:
            torch._foreach_zero_([part for number in unused for part in (self._views[number], self._used[number])])
        all_reduce(self._flat)
        # A rank that used every parameter need not wait for the device.
        used = self._used.tolist() if unused else [True] * len(self._views)
        for parameter, view, is_used in zip(self._parameters, self._views, used, strict=True):
            parameter.grad = view if is_used else None
