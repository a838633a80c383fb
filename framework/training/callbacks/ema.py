"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor

from framework.contracts import RunState
from framework.data.builder import Fraction


class EMA:
    """Keeps a moving average of the parameters and floating-point buffers. Evaluation and `model/` use the average.

    Args:
        decay: The share of the old average that each update keeps.
        warmup: Whether the decay at update t is at most (1 + t) / (10 + t). Without that, the average of a short run is
            mostly its random start.
    """

    may_stop = False
    same_state_on_all_ranks = True

    def __init__(self, decay: Fraction = 0.999, warmup: bool = True) -> None:
        self._decay, self._warmup = decay, warmup
        self._averages: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def on_start(self, run: RunState) -> None:
        saved, buffers = self._averages, dict(run.model.named_buffers(remove_duplicate=False))

        def is_averaged(name: str, tensor: Any) -> bool:
            if not torch.is_tensor(tensor) or tensor.layout != torch.strided:
                return False
            if name in buffers and ((saved and name not in saved) or not _has_average(name, tensor)):
                return False
            return bool(tensor.is_floating_point() or tensor.is_complex())

        own = {name: tensor for name, tensor in run.model.state_dict().items() if is_averaged(name, tensor)}
        self._dtypes = {name: tensor.dtype for name, tensor in own.items()}
        # In half precision, a step of a thousandth would be rounded away. On XLA, only clone() copies the buffer.
        self._averages = {
            name: (saved[name] if name in saved else tensor.clone()).to(tensor.device, _full(tensor.dtype))
            for name, tensor in own.items()
        }

    def after_update(self, run: RunState) -> None:
        current = run.model.state_dict()
        decay = min(self._decay, (1 + run.update) / (10 + run.update)) if self._warmup else self._decay
        kinds: dict[Any, list[tuple[Tensor, Tensor]]] = {}  # One list takes only tensors that lie on one mesh.
        for name, average in self._averages.items():
            kind = type(average), getattr(average, "device_mesh", None)
            kinds.setdefault(kind, []).append((average, current[name].to(average.dtype)))
        for pairs in kinds.values():
            torch._foreach_lerp_([average for average, _ in pairs], [own for _, own in pairs], 1 - decay)

    def evaluation_weights(self) -> dict[str, Tensor]:
        return {name: average.to(self._dtypes.get(name, average.dtype)) for name, average in self._averages.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = state["averages"]


def _full(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def _has_average(name: str, buffer: Tensor) -> bool:
    """Leave out a mask of -inf, a queue that grows, and a spectral norm's vectors, whose length must stay 1."""
    return bool(buffer.numel() and buffer.isfinite().all()) and not name.endswith(
        ("._u", "._v", "weight_u", "weight_v")
    )
