"""A whole model on each rank."""

import inspect
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from framework.distributed.backends.base import Materialise
from framework.distributed.backends.process_group import ProcessGroupBackend


class DDP(ProcessGroupBackend):
    """Trains with DistributedDataParallel."""

    _wrapped: DistributedDataParallel | None = None
    _frozen: Sequence[Tensor] = ()

    def wrap(self, learner: nn.Module, materialise: Materialise) -> nn.Module:
        # Buffers are sent once an update, in `finish_backward`. Newer torch has another name for the switch.
        has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
        # find_unused_parameters also fixes the buckets. DDP otherwise regroups them after the first update, which
        # changes the order of sums, and a resumed run would differ from an uninterrupted one in the last bit.
        self._wrapped = DistributedDataParallel(
            super().wrap(learner, materialise), find_unused_parameters=True, **no_buffers
        )
        self._frozen = [parameter for parameter in learner.parameters() if not parameter.requires_grad]
        self._wrapped.register_comm_hook(None, _sum_bucket)
        _spend_unused_parameters_warning(self.world.device)
        return self._wrapped

    def accumulating(self) -> AbstractContextManager[Any]:
        assert self._wrapped
        return self._wrapped.no_sync()

    def finish_backward(self) -> None:
        if thawed := [parameter for parameter in self._frozen if parameter.requires_grad]:
            self._sum_gradients(thawed)
        super().finish_backward()

    def _sum_gradients(self, parameters: list[Tensor]) -> None:
        """DDP's buckets hold only what was trainable at the start, and a callback may unfreeze more."""
        for parameter, is_used in zip(
            parameters, self.on_any_rank([p.grad is not None for p in parameters]), strict=True
        ):
            if is_used:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                self.all_reduce(parameter.grad)

    def teardown(self, failed: bool) -> None:
        self._wrapped, self._frozen = None, ()
        super().teardown(failed)


def _sum_bucket(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Losses come already divided by their count. DDP's own mean would add a rounding that varies with world size."""
    reduced: torch.futures.Future[Any] = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return reduced.then(lambda future: future.value()[0])


def _spend_unused_parameters_warning(device: torch.device) -> None:
    """Once a process, DDP advises turning find_unused_parameters off, from C++ and past any warning filter.

    Users cannot act on that. Let a dummy draw the warning while nothing else of ours writes to stderr.
    """
    dummy = DistributedDataParallel(nn.Linear(1, 1, device=device), find_unused_parameters=True)
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        dummy(torch.zeros(1, device=device))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
