"""How fast a run trains, and how much memory it takes. These vary from run to run, so they stay out of its metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from framework.contracts import Batch
from framework.data.loading.batches import LocalBatch
from framework.distributed.backends.base import World
from framework.utils.devices import peak_memory

_SECONDS_BETWEEN_READINGS = 5.0


class Speedometer:
    """It also says when the screen is next due a loss: after updates 1, 4, 16 and so on, and then every few seconds."""

    def __init__(self, world: World, update: int) -> None:
        self._world, self._first_update, self._read_at_update = world, update, update
        self._began, self._samples = time.perf_counter(), 0
        self._tokens: Any = 0  # A tensor, if the batches are on a GPU.
        self._figures: dict[str, float] = {}
        self.due_at = update + 1

    def add(self, local_batch: LocalBatch, generated: int | None = None) -> None:
        """The tokens that an update has `generated` count in place of its prompts'."""
        self._samples += local_batch.size
        if generated is not None:
            self._tokens += generated
            return
        for micro_batch in local_batch.micro_batches:
            if "input_ids" in micro_batch.batch and not micro_batch.filler:
                self._tokens = self._tokens + _count_tokens(micro_batch.batch)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def read(self, update: int) -> dict[str, float]:
        """The figures since the last reading. Every rank calls this, once the device has caught up."""
        if update == self._read_at_update:
            return self._figures
        now, world = time.perf_counter(), self._world
        own = [now - self._began, int(self._tokens), peak_memory(world.device)]
        times, tokens, peaks = zip(*world.coordinator.gather("speed", own), strict=True)
        seconds = max(*times, 1e-9)
        self._figures = {"samples_per_second": self._samples / seconds}
        if any(tokens):
            self._figures["tokens_per_second"] = sum(tokens) / world.tp_size / seconds
        self._figures["peak_memory_gb"] = max(peaks) / 1e9
        # Each reading waits for the device, so even the slowest updates get one only every third time.
        in_time = max(3, int(_SECONDS_BETWEEN_READINGS * (update - self._read_at_update) / seconds))
        self.due_at = update + min(3 * (update - self._first_update), in_time)
        self._read_at_update, self._began, self._samples, self._tokens = update, now, 0, 0
        return self._figures


def _count_tokens(batch: Batch) -> Any:
    """Without padding, where the batch says what is padding."""
    if isinstance(lengths := batch.get("text_lengths"), list):
        return sum(lengths)
    ids, mask = batch["input_ids"], batch.get("text_mask", batch.get("attention_mask"))
    if not isinstance(ids, Tensor):
        return 0
    return mask.count_nonzero() if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()
