"""The backend interface. Its defaults are right for one worker."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.coordinator import Coordinator
from framework.distributed.placement import Placement


@dataclass(frozen=True)
class World:
    coordinator: Coordinator
    placement: Placement
    device: torch.device


# Gives a module's own tensors their device and values. Called on parents before their children.
Materialise = Callable[[nn.Module], None]


class Backend:
    max_world_size: int | None = None
    shards_state = False  # Whether each rank holds, and must save, a part of the state.
    saving_group: Any = None  # If so, a process group for the saves alone, since they run beside training.

    _learner: nn.Module | None = None

    def setup(self, world: World) -> None:
        self.world = world

    def keep_passes_local(self) -> bool:
        """Before `wrap`: ask that no collective run inside a forward or backward pass. Return whether none will."""
        return self.max_world_size == 1

    def wrap(self, learner: nn.Module, materialise: Materialise) -> nn.Module:
        """Put the model and its losses on the device. Return what to call for a training pass."""
        self._learner = learner
        for module in learner.modules():
            materialise(module)
        return learner.to(self.world.device)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around the forward and backward pass of each piece but an update's last."""
        return nullcontext()

    def finish_backward(self) -> None:
        """After an update's last piece: leave every rank with the sum, not the mean, of all gradients."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's picklable value, on rank 0; elsewhere, an empty list."""
        return [value]

    def share(self, value: Any, source: int) -> Any:
        """The picklable value of rank `source`, on every rank."""
        return value

    def abort(self) -> None:
        """After a failure, from any thread: release whatever waits for another rank."""

    def teardown(self, failed: bool) -> None:
        """Undo `setup` and `wrap`, however far they got."""
        learner, self._learner = self._learner, None
        if learner is not None:
            learner.zero_grad()
            if self.world.device.type == "cuda":
                # After an error on the device, every call raises it again, which must not replace the first cause.
                with suppress(RuntimeError) if failed else nullcontext():
                    learner.cpu()
                    gc.collect()
                    torch.cuda.empty_cache()
