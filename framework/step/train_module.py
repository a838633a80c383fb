"""The model and its losses as one module: what a backend wraps, and a checkpoint holds."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.loading.batches import Batch, task_of
from framework.errors import ConfigError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
Sums = dict[str, Tensor]  # By a loss's name, or by `name/part` for a loss that gives several.


class TrainModule(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        losses: dict[str, nn.Module],
        weights: dict[str, float],
        precision: str,
        tasks: Mapping[str, str | None] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.losses = nn.ModuleDict(losses)
        self.loss_weights = weights
        self._tasks = tasks or {}  # Of the losses that are for one task of a mixture.
        self._dtype = PRECISIONS[precision]
        self.counted = [name for name, loss in losses.items() if hasattr(loss, "count")]
        self._compiled: Callable[..., tuple[Any, Sums]] | None = None

    def compile_training(self, mode: str | None) -> None:
        """A method is compiled, not a module, so parameters keep their names. Evaluation stays eager."""
        # With dynamic shapes, the kernels would depend on which shapes came first, and a resume would round otherwise.
        self._compiled = torch.compile(self._run, dynamic=False, mode=mode)

    def forward(
        self, batch: Batch, device_type: str, scales: Mapping[str, Any] | None = None, scored: bool = True
    ) -> Any:
        """With `scales`: the loss to differentiate, and the sums. Without: the output and, if `scored`, the sums."""
        run = self._compiled if self._compiled and scales is not None else self._run
        with torch.autocast(device_type, self._dtype) if self._dtype else nullcontext():
            output, sums = run(batch, scored)
        if scales is None:
            return output, sums
        terms = [value * scales[loss_name(key)] for key, value in sums.items()]
        return sum(terms[1:], terms[0]), {key: value.detach() for key, value in sums.items()}

    def _run(self, batch: Batch, scored: bool) -> tuple[Any, Sums]:
        output = self.model(batch)
        if not isinstance(output, Mapping):
            raise ConfigError(
                f"model: forward returned a {type(output).__name__}. Return a dict, such as {{'scores': logits}}."
            )
        return output, self._sums(output, batch) if scored else {}

    def counts(self, batch: Batch, samples: int) -> dict[str, Any]:
        """Each loss's divisor for one micro-batch."""
        losses = self.losses_for(task_of(batch))
        counts = {name: loss.count(batch) if hasattr(loss, "count") else None for name, loss in losses.items()}
        return dict.fromkeys(self.losses, 0) | {name: samples if n is None else n for name, n in counts.items()}

    def losses_for(self, task: str | None) -> dict[str, Any]:
        return {name: loss for name, loss in self.losses.items() if self._tasks.get(name) in (None, task)}

    def _sums(self, output: Mapping[str, Any], batch: Batch) -> Sums:
        sums: Sums = {}
        for name, loss in self.losses_for(task_of(batch)).items():
            value = loss(output, batch)
            sums |= (
                {f"{name}/{part}": item for part, item in value.items()}
                if isinstance(value, Mapping)
                else {name: value}
            )
        for key, value in sums.items():
            if not isinstance(value, Tensor) or value.numel() != 1:
                found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise ConfigError(f"losses.{key}: gave {found}. A loss returns one tensor: its sum over the batch.")
        return {key: value.reshape(()) if value.dim() else value for key, value in sums.items()}


def loss_name(key: str) -> str:
    return key.partition("/")[0]
