"""Whether a model computes the same with its layers split. Its own code between them may not, and raise nothing."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from framework.errors import SettingError

_ROWS = 64  # Kept of each layer's input.
_REMEDY = (
    "Between a colwise and a rowwise layer, each rank has a part of the features. Take the number of heads from the "
    "tensor, as view(B, T, -1, head_size) does. For a fused layer, or a norm or softmax over all features, use "
    "colwise_gather_output and rowwise_split_input."
)


class PlanCheck:
    """Gathering each colwise output gives the model's code whole tensors, as on one process."""

    def __init__(self, styles: Mapping[nn.Module, str], names: Mapping[nn.Module, str], group: Any) -> None:
        self._colwise = [module for module, style in styles.items() if style == "colwise"]
        self._rowwise = {module: names[module] for module, style in styles.items() if style == "rowwise"}
        self._planned, self._group, self._tolerance = list(styles), group, 0.0

    def __call__(self, forward: Callable[[], object]) -> None:
        if not self._rowwise:
            return
        whole, again = self._inputs(forward, gathers=True), self._inputs(forward, gathers=True)
        try:
            split = self._inputs(forward, gathers=False)
        except (RuntimeError, ValueError) as error:
            if not re.search("shape|size|unpack", str(error)):
                raise
            raise _misfit(f"the model runs whole, but split it raises '{error}'") from error
        for name, expected in whole.items():
            is_random = not _is_close(again.get(name), expected, 1e-6)
            if not is_random and not _is_close(split.get(name), expected, self._tolerance):
                raise _misfit(f"{name} gets other values than on one process")

    def _inputs(self, forward: Callable[[], object], gathers: bool) -> dict[str, Tensor]:
        """Some rows of this rank's part of each rowwise layer's input."""
        found: dict[str, Tensor] = {}

        def record(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            own = arguments[0].chunk(self._group.size(), -1)[self._group.rank()] if gathers else arguments[0]
            rows, kind = own.flatten(0, -2) if own.dim() > 1 else own, own.device.type
            found.setdefault(self._rowwise[module], rows[:: 1 + len(rows) // _ROWS].to(torch.float32, copy=True))
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else own.dtype
            self._tolerance = max(self._tolerance, torch.finfo(dtype).eps ** 0.5)
            return (own.contiguous(), *arguments[1:])

        with ExitStack() as hooks:
            for module in self._colwise if gathers else ():
                hooks.enter_context(module.register_forward_hook(self._gather))
            for module in self._rowwise:
                hooks.enter_context(module.register_forward_pre_hook(record, prepend=True))
            for module in self._planned:
                hooks.enter_context(module.register_forward_hook(_wait))
            forward()
        return found

    def _gather(self, _module: nn.Module, _arguments: object, output: Tensor) -> Tensor:
        parts = [output.new_empty(output.shape) for _ in range(self._group.size())]
        dist.all_gather(parts, output.contiguous(), self._group)
        return torch.cat(parts, -1)


def _wait(_module: nn.Module, _arguments: object, output: Any) -> None:
    """Torch keeps a collective whose result nobody reads, and with it the group and its sockets."""
    if isinstance(output, AsyncCollectiveTensor):
        output.wait()


def _is_close(found: Tensor | None, expected: Tensor, tolerance: float) -> bool:
    if found is None or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _misfit(cause: str) -> SettingError:
    return SettingError("backend.tensor_plan", f"{cause}, so the plan does not fit the model.\n{_REMEDY}")
