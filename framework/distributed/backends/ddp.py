"""A whole model on each rank."""

import inspect
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from framework.distributed.backends.base import TALLY_SIZE, Materialise
from framework.distributed.backends.process_group import ProcessGroupBackend, Transport
from framework.distributed.backends.support.flat_gradients import has_sparse_gradients
from framework.errors import SettingError


class DDP(ProcessGroupBackend):
    """Trains with DistributedDataParallel, which sums gradients while the next are computed.

    Gradients that fit in one bucket have nothing to overlap with, and are summed at once after the last micro-batch.

    Args:
        transport: The library that carries tensors between ranks. `auto` takes NCCL on GPUs and gloo on CPUs.
        bucket_mb: The megabytes of gradients that are summed together.
    """

    orders_sums = True
    loss_tally_size = TALLY_SIZE
    _wrapped: DistributedDataParallel | None = None
    _passes_are_local = False

    def __init__(self, transport: Transport = "auto", bucket_mb: PositiveFloat = 25) -> None:
        super().__init__(transport)
        self._bucket_mb = bucket_mb

    def keep_passes_local(self) -> bool:
        self._passes_are_local = True
        return True

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        super().wrap(train_module, materialise)
        parameters = list(train_module.parameters())
        is_small = (
            sum(parameter.nbytes for parameter in parameters if parameter.requires_grad) <= self._bucket_mb * 2**20
        )
        if self._passes_are_local or (is_small and not has_sparse_gradients(train_module)):
            return train_module
        # DDP's buckets hold only what is trainable at the start, and a callback may unfreeze more.
        self._summed_at_once = [parameter for parameter in parameters if not parameter.requires_grad]
        self._wrapped = self._with_buckets(train_module)
        return self._wrapped

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._wrapped.no_sync() if self._wrapped else nullcontext()

    def backward(self, loss: Tensor) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if "ready only once" not in str(error):
                raise
            message = "its activation checkpoints hide their parameters from DDP. Give them use_reentrant=False."
            raise SettingError("model", message) from error

    def teardown(self, failed: bool) -> None:
        self._wrapped = None
        super().teardown(failed)

    def _with_buckets(self, train_module: nn.Module) -> DistributedDataParallel:
        # Buffers are sent once an update, in `finish_backward`. Newer torch has another name for the switch.
        has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
        options |= {"bucket_cap_mb": self._bucket_mb, "gradient_as_bucket_view": True}
        # find_unused_parameters also fixes the buckets. DDP otherwise regroups them after the first update, which
        # changes the order of sums, and a resumed run would differ from an uninterrupted one in the last bit.
        wrapped = DistributedDataParallel(train_module, find_unused_parameters=True, **options)
        wrapped.register_comm_hook(None, _sum_bucket)
        _spend_unused_parameters_warning(self.world.device)
        return wrapped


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
