"""Learning rates in tensors, so that a recorded step follows the schedule."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

_RECORDABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def is_recordable(optimizer: Optimizer) -> bool:
    """Only these fused steps are known to keep all their state on the device."""
    return type(optimizer) in _RECORDABLE and all(group.get("fused") for group in optimizer.param_groups)


class TensorRates:
    """Schedulers, callbacks and checkpoints go on seeing numbers: the tensors stand in only during a step."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._tensors: list[torch.Tensor] = []

    def refresh(self) -> None:
        groups = self._optimizer.param_groups
        self._tensors += [torch.zeros((), device=self._device) for _ in groups[len(self._tensors) :]]
        for tensor, group in zip(self._tensors, groups, strict=False):
            tensor.fill_(group["lr"])

    def frozen_settings(self) -> Hashable:
        """What a recorded step cannot follow, such as the momentum that OneCycleLR moves."""
        groups = self._optimizer.param_groups
        return repr([[value for name, value in group.items() if name not in ("lr", "params")] for group in groups])

    @contextmanager
    def in_place(self, recording: bool = False) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, tensor in zip(groups, self._tensors, strict=False):
            group.update({"lr": tensor, "capturable": True} if recording else {"lr": tensor})
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.clear()
                group.update(values)
