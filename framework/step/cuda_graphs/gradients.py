"""One set of gradients for all graphs, so that another shape of batch costs no more memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


class SharedGradients:
    """Each graph adds to these tensors, and so does an eager pass that follows it in an update."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, Tensor] = {}

    def attach(self, parameters: Sequence[Tensor]) -> None:
        """Make them these parameters' gradients, with what the update has summed so far. The others keep None."""
        cleared = []
        for parameter in parameters:
            if (shared := self._tensors.get(parameter)) is None:
                shared = self._tensors[parameter] = torch.empty_like(parameter)
            if (summed := parameter.grad) is shared:
                continue
            if summed is None:
                cleared.append(shared)
            else:
                shared.copy_(summed)
            parameter.grad = shared
        if cleared:
            torch._foreach_zero_(cleared)
