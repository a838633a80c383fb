"""An update's passes under a fixed order. Nothing that a pass computes depends on which others its rank has run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from framework.data.loading.batches import MicroBatch
from framework.distributed.fixed_order import FixedOrder, OrderedSum


class OrderedPasses:
    """Each pass starts with no gradients, and from the buffers that the update began with.

    What the first micro-batch writes to a buffer is kept, as if each had a rank of its own. That matters for layers
    such as spectral normalisation, which read what their last call wrote.
    """

    def __init__(self, root: nn.Module, order: FixedOrder, kept_elsewhere: Collection[nn.Module]) -> None:
        """The running statistics of the layers in `kept_elsewhere` are left alone."""
        self._root, self._order = root, order
        self._sums: dict[str, tuple[list[int], list[OrderedSum]]] = {}  # By phase, with the ids of its parameters.
        saved = {id(value) for value in root.state_dict(keep_vars=True).values()} if order.leaves > 1 else set()
        self._places = [
            (module, name)
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved and buffer.layout == torch.strided
            if module not in kept_elsewhere or name not in ("running_mean", "running_var", "num_batches_tracked")
        ]

    @contextmanager
    def summing(self, phase: str) -> Iterator[Callable[[MicroBatch], None]]:
        """Every rank enters this around its passes, and calls what it yields after each. It leaves the gradients."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for parameter in self._root.parameters():
            if parameter.requires_grad:
                parameter.grad = None
                by_type.setdefault(parameter.dtype, []).append(parameter)
        groups = list(zip(by_type.values(), self._sums_for(phase, by_type.values()), strict=True))
        buffers = self._buffers()
        start = [buffer.detach().clone() for buffer in buffers]
        kept = list(start)

        def after_pass(micro_batch: MicroBatch) -> None:
            for parameters, total in groups:
                if not micro_batch.filler:
                    total.add([parameter.grad for parameter in parameters])
                for parameter in parameters:
                    parameter.grad = None
            if micro_batch.number == 0:
                kept[:] = [buffer.detach().clone() for buffer in self._buffers()]
            self._write(buffers, start)

        yield after_pass
        for parameters, total in groups:
            for trained, gradient in zip(parameters, total.finish(), strict=True):
                trained.grad = gradient
        self._write(buffers, kept)
        if self._order.ranks > 1 and (self._places or self._order.leaves == 1):
            self._order.backend.share_buffers()

    def _sums_for(self, phase: str, groups: Collection[list[Tensor]]) -> list[OrderedSum]:
        ids = [id(parameter) for parameters in groups for parameter in parameters]
        if phase not in self._sums or self._sums[phase][0] != ids:
            self._sums[phase] = ids, [OrderedSum(self._order, parameters) for parameters in groups]
        return self._sums[phase][1]

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    @torch.no_grad()
    def _write(self, buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for (module, name), buffer, value in zip(self._places, buffers, values, strict=True):
            # A cache that has grown stays: the module has noted its new size.
            if getattr(module, name).shape == buffer.shape == value.shape:
                setattr(module, name, buffer.copy_(value))
