"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor

from framework.contracts import RunState
from framework.data.builder import Fraction


class EMA:
    """Averages parameters and floating-point buffers after each update. Evaluation and `model/` use the average."""

    may_stop = False

    def __init__(self, decay: Fraction = 0.999) -> None:
        self._decay = decay
        self._averages: dict[str, Tensor] = {}

    def on_start(self, run: RunState) -> None:
        self._averages = {
            name: self._averages[name].to(tensor.device) if name in self._averages else tensor.clone()
            for name, tensor in run.model.state_dict().items()
            if torch.is_tensor(tensor) and tensor.is_floating_point()
        }

    def after_update(self, run: RunState) -> None:
        current = run.model.state_dict()
        for name, average in self._averages.items():
            average.lerp_(current[name], 1 - self._decay)

    def evaluation_weights(self) -> dict[str, Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = state["averages"]
