"""One worker, and no process group."""

from typing import Any

from torch import Tensor, nn

from framework.distributed.backends.base import Backend, Materialise


class Single(Backend):
    """Trains in one process."""

    max_world_size = 1
    orders_sums = True
    verifiable = False

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        return self._place(train_module, materialise)

    def finish_backward(self) -> None:
        pass

    def all_reduce(self, tensor: Tensor) -> None:
        pass

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def share(self, value: Any, source: int) -> Any:
        return value
