"""BatchNorm's running statistics, as one process would have them after all micro-batches of an update in order.

Each pass starts from the statistics that the update began with, and notes how far it has moved them. A layer moves
them linearly, so those changes and the number of its calls are enough to work out the whole sequence. One all-reduce
gives every rank a table with a row for each micro-batch. Only one rank fills a row, so the sum rounds nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.data.loading.batches import MicroBatch
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend
from framework.utils.devices import send

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class RunningStatistics:
    def __init__(self, root: nn.Module, backend: Backend, settings: Training) -> None:
        self._backend, ranks = backend, backend.world.dp_size
        self._rows = MicroBatchSplitter(settings.known_micro_batch_size, 0, ranks).count(settings.batch_size)
        self._has_fixed_rows = settings.orders_sums  # Their number must not follow that of the ranks.
        is_needed = self._rows > 1 and settings.batchnorm_statistics == "all_ranks"
        # A layer that spans the ranks has seen their samples already.
        spanning = (AcrossRanks, nn.SyncBatchNorm) if ranks > 1 else ()
        self.layers: list[Any] = [
            layer
            for layer in root.modules()
            if is_needed and _has_statistics(layer) and not isinstance(layer, spanning)
        ]
        self._hooks = [
            layer.register_forward_hook(_count_call) for layer in self.layers if isinstance(layer, _INSTANCE_NORMS)
        ]
        self._layout: _Layout | None = None

    @contextmanager
    def in_order(self, passes: int) -> Iterator[Callable[[MicroBatch], None]]:
        """Every rank enters this around its passes, and calls what it yields after each. Nothing waits for a GPU."""
        if not self.layers:
            yield lambda _: None
            return
        start, counted = self._read()
        # A batch size may be far above the size of the data.
        rows = self._rows if self._has_fixed_rows else min(self._rows, passes * self._backend.world.dp_size)
        table = start.new_zeros(rows, len(start) + len(counted))

        def keep(micro_batch: MicroBatch) -> None:
            if not micro_batch.filler:
                values, counts = self._read()
                table[micro_batch.number] = torch.cat([values - start, counts - counted])
                self._write(start, counted)

        yield keep
        self._backend.all_reduce(table)
        if self._layout is None or self._layout.described != _describe(self.layers):
            self._layout = _Layout(self.layers, start)
        # A frozen layer takes no steps. What a pass copies into it counts once, or each copy would overshoot further.
        table[1:] *= self._layout.is_training
        changes, calls = table[:, : len(start)], table[:, len(start) :].long()
        total = self._layout.total_change(changes, calls, counted)
        self._write(start + total, counted + calls.sum(0) * self._layout.keeps_count)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        statistics = [own for layer in self.layers for own in (layer.running_mean, layer.running_var)]
        return statistics, [layer.num_batches_tracked for layer in self.layers]

    def _read(self) -> tuple[Tensor, Tensor]:
        statistics, counts = self._buffers()
        values = torch.cat(statistics).detach()
        return values.to(torch.promote_types(values.dtype, torch.float32)), torch.stack(counts)

    @torch.no_grad()
    def _write(self, values: Tensor, counted: Tensor) -> None:
        statistics, counts = self._buffers()
        torch._foreach_copy_(statistics, list(values.split([len(own) for own in statistics])))
        torch._foreach_copy_(counts, list(counted.unbind()))


class _Layout:
    """Each layer's momentum and its columns in the table, kept on the device."""

    def __init__(self, layers: list[Any], like: Tensor) -> None:
        def placed(values: Any, dtype: torch.dtype | None = None) -> Tensor:
            return send(torch.as_tensor(values, dtype=dtype), like.device)

        self.described = _describe(layers)
        widths = torch.tensor([2 * len(layer.running_mean) for layer in layers])
        self._layer_of, self._last_columns = placed(torch.repeat_interleave(widths)), placed(widths.cumsum(0) - 1)
        self._decays = placed([1 - (layer.momentum or 0) for layer in layers], like.dtype)
        self._is_cumulative = placed([layer.momentum is None for layer in layers])
        trains = placed([layer.training for layer in layers], like.dtype)
        self.is_training = torch.cat([trains.index_select(0, self._layer_of), trains])  # For each column.
        self.keeps_count = placed([not isinstance(layer, _INSTANCE_NORMS) for layer in layers])

    def total_change(self, changes: Tensor, calls: Tensor, counted: Tensor) -> Tensor:
        """`changes` and `calls` have a row for each micro-batch. `counted` has each layer's calls before those."""
        # A layer with a forward of its own may move its statistics without counting. That is taken for one call.
        moved = (changes != 0).cumsum(1).index_select(1, self._last_columns)
        calls = torch.maximum(calls, nn.functional.pad(moved, (1, 0)).diff(dim=1).clamp(max=1))
        later = calls.sum(0) - calls.cumsum(0)
        shares = (counted + calls).to(changes.dtype) / (counted + calls.sum(0)).clamp(min=1)
        terms = changes * torch.where(self._is_cumulative, shares, self._decays**later).index_select(1, self._layer_of)
        while half := len(terms) // 2:  # Not sum(), whose order depends on the number of threads.
            terms[:half] += terms[-half:]
            terms = terms[:-half]
        return terms[0]


def _describe(layers: list[Any]) -> list[tuple[float | None, int, bool]]:
    """A callback or an update rule may change these."""
    return [(layer.momentum, len(layer.running_mean), layer.training) for layer in layers]


def _has_statistics(layer: Any) -> bool:
    has_buffers = all(isinstance(getattr(layer, name, None), Tensor) for name in _BUFFERS)
    return has_buffers and hasattr(layer, "momentum") and layer.running_mean.dim() == 1


def _count_call(layer: Any, *_: object) -> None:
    """InstanceNorm has a counter, but does not use it. A CUDA graph replays this addition too."""
    if layer.training:
        layer.num_batches_tracked.add_(1)
