"""The model, its losses and its update rule as one module: what a backend wraps, and a checkpoint holds."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch, Output, implements
from framework.data.loading.batches import task_of
from framework.errors import SettingError, abridge
from framework.losses.reduction import ReducedLoss, sum_from_mean
from framework.step.forward import as_output, call_loss, call_model
from framework.step.logged import logged_sums
from framework.utils.devices import PRECISIONS, autocast

Sums = dict[str, Tensor]  # By a loss's name, or by `name/part` for a loss that gives several.
Scales = Mapping[str, Tensor | float]  # For each loss, its weight divided by its count over the whole update.


class TrainModule(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        losses: dict[str, nn.Module],
        weights: dict[str, float],
        precision: str,
        tasks: Mapping[str, str | None],
        rule: Any = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.losses = nn.ModuleDict(losses)
        self.rule = rule  # If it is a module, its state is saved under `rule.`, and so stays out of the model's.
        self.loss_weights = weights
        self.adapters: dict[str, Any] = {}  # What `model/` records of `model.lora`.
        self.head_parameters: list[str] = []  # The names of the model's new parameters, beside pretrained ones.
        self._tasks = tasks  # It names the task of each loss that is for one task of a mixture.
        self.dtype = PRECISIONS.get(precision)  # None while `auto` is not settled.
        reduced = {name: loss for name, loss in losses.items() if isinstance(loss, ReducedLoss)}
        self._means = {name for name, loss in reduced.items() if loss.gives_mean}
        self.undivided = {name for name, loss in reduced.items() if not loss.is_divided}
        self.counted = [name for name in losses if implements(losses[name], "count") and name not in self.undivided]
        self._rule_forwards, self._rule_evaluates = implements(rule, "forward"), implements(rule, "evaluate")
        self.rolls_out = implements(rule, "roll_out")  # Its losses then apply only to the batches that it makes.
        self._compiled: Callable[..., tuple[Output, Sums]] | None = None

    def compile_training(self, mode: str | None) -> None:
        """A method is compiled, not a module, so parameters keep their names. Evaluation stays eager."""
        # With dynamic shapes, the kernels would depend on which shapes came first, and a resume would round otherwise.
        self._compiled = torch.compile(self._run, dynamic=False, mode=mode)

    def stop_compiling(self) -> None:
        self._compiled = None

    @property
    def is_compiled_whole(self) -> bool:
        return self._compiled is not None

    def forward(
        self,
        batch: Batch,
        device_type: str,
        samples: int,
        scales: Scales | None = None,
        phase: str = "default",
        scored: bool = True,
        call: Callable[[], Any] | None = None,
    ) -> Any:
        """With `scales`, return the loss to differentiate and the sums. Else return the output and, if `scored`, sums.

        The sums include those of `output["log"]`, which `is_logged` tells from the losses.
        The batch comes first and the rule runs in here, because DDP, FSDP and XLA hook this call. For the same
        reason, a `call` that uses the model is made in here, in place of the pass.
        """
        with autocast(device_type, self.dtype):
            if call:
                return call()
            if scales is None:
                output, sums = self._run(batch, samples, None, tuple(self.losses) if scored else ())
                return output, sums | _logged(output, samples) if scored else sums
            output, sums = (self._compiled or self._run)(batch, samples, phase, tuple(scales))
        if not sums:
            raise SettingError("losses", f"{abridge(scales)} gave nothing to minimise, in the phase '{phase}'.")
        terms = [value * scales[loss_name(key)] for key, value in sums.items()]
        return sum(terms[1:], terms[0]), {key: value.detach() for key, value in sums.items()} | _logged(output, samples)

    def counts(self, batch: Batch, samples: int, batch_size: int, names: Collection[str]) -> dict[str, Any]:
        """The divisors of these losses for one micro-batch. Those of an undivided loss add up to 1 a batch."""
        counts: dict[str, Any] = dict.fromkeys(names, 0)
        for name, loss in self.losses_for(task_of(batch)).items():
            if name in counts:
                counts[name] = samples / batch_size if name in self.undivided else _count(loss, batch, samples)
        return counts

    def losses_for(self, task: str | None) -> dict[str, Any]:
        return {name: loss for name, loss in self.losses.items() if self._tasks.get(name) in (None, task)}

    def sums(self, output: Output, batch: Batch, samples: int, names: Collection[str]) -> Sums:
        sums: Sums = {}
        for name, loss in self.losses_for(task_of(batch)).items():
            if name in names:
                own = _named(name, call_loss(name, loss, output, batch))
                if name in self._means:
                    count = _count(loss, batch, samples)
                    own = {key: sum_from_mean(value, count) for key, value in own.items()}
                sums |= own
        return sums

    def _run(self, batch: Batch, samples: int, phase: str | None, names: tuple[str, ...]) -> tuple[Output, Sums]:
        """An evaluation has no `phase`."""
        if phase is not None and self._rule_forwards:
            output = as_output(self.rule.forward(self.model, batch, phase), "update_rule")
        elif phase is None and self._rule_evaluates:
            output = as_output(self.rule.evaluate(self.model, batch), "update_rule")
        else:
            output = call_model(self.model, batch)
        return output, self.sums(output, batch, samples, names)


def _logged(output: Output, samples: int) -> dict[str, Any]:
    return logged_sums(output["log"], samples) if "log" in output else {}


def _count(loss: Any, batch: Batch, samples: int) -> Any:
    count = loss.count(batch) if hasattr(loss, "count") else None
    return samples if count is None else count


def _named(name: str, value: Any) -> Sums:
    parts = {f"{name}/{part}": item for part, item in value.items()} if isinstance(value, Mapping) else {name: value}
    for key, item in parts.items():
        if not isinstance(item, Tensor) or item.numel() != 1:
            found = f"shape {list(item.shape)}" if isinstance(item, Tensor) else f"a {type(item).__name__}"
            raise SettingError(f"losses.{key}", f"gave {found}. A loss returns one tensor: its sum over the batch.")
    return {key: item.reshape(()) if item.dim() else item for key, item in parts.items()}


def loss_name(key: str) -> str:
    return key.partition("/")[0]
