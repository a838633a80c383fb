"""What `self.log` is given, under Lightning's names and with its reductions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.errors import SettingError

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


class Entry(NamedTuple):
    """How one name is logged."""

    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    metric: str | None  # The name of the torchmetrics object that was given in place of a number.

    def name_for(self, period: str) -> str:
        return f"{self.name}_{period}" if self.on_step and self.on_epoch else self.name


def reduction_of(reduce_fx: Any, name: str) -> str:
    word = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if word not in _REDUCTIONS:
        raise SettingError("model", f"self.log({name!r}) has a reduce_fx that is not mean, sum, min or max.")
    return _REDUCTIONS[word]


def as_number(value: Any, name: str) -> Tensor:
    try:
        number = torch.as_tensor(value).detach().reshape(()).clone()
    except (TypeError, ValueError, RuntimeError):
        given = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise SettingError("model", f"the value logged as {name!r} is {given}. Log one number at a time.") from None
    return number if number.dtype == torch.float64 else number.float()


@dataclass
class Totals:
    """The values that one loop has logged for the end of its epoch. They stay on their device until then."""

    numbers: dict[Entry, tuple[Any, float]] = field(default_factory=dict)  # A total and its weight.
    logged_metrics: set[str] = field(default_factory=set)  # Lightning resets these after the epoch.

    def add(self, entry: Entry, value: Tensor | None, weight: float) -> None:
        if value is None:
            self.numbers[entry] = None, 1
            return
        weight = weight if entry.reduction == "mean" else 1
        value = value * weight
        if entry in self.numbers:
            total, weights = self.numbers[entry]
            combine = {"min": torch.minimum, "max": torch.maximum}.get(entry.reduction, torch.add)
            value, weight = combine(total.to(value.device), value), weight + weights
        self.numbers[entry] = value, weight

    def take(self, metrics: dict[str, Any]) -> dict[Entry, Tensor]:
        values = {}
        for entry, (total, weight) in self.numbers.items():
            if entry.metric is not None:
                total = as_number(metrics[entry.metric].compute(), entry.name)
            values[entry] = total / weight if entry.reduction == "mean" else total
        self.numbers = {}
        return values
