"""What users implement. Lockstep looks methods up by name, so a class need not inherit from these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from torch import Tensor, nn
    from torch.optim import Optimizer

# Of an item that is a tuple, the last element is under "targets", and the others are under 0, 1, ...
Batch = Mapping[Any, Any]
Output = Mapping[str, Any]


class Loss(Protocol):
    """A `torch.nn.Module`. Lockstep divides its sums by its counts, both taken over the whole update."""

    def forward(self, output: Output, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """The sum over a micro-batch, or several sums by name."""

    def count(self, batch: Batch) -> Tensor | float | None:
        """Optional: the divisor of that sum. None means the number of samples."""


class Metric(Protocol):
    """It sees a whole split, in order, on rank 0. Early stopping reads an attribute `higher_is_better`."""

    def update(self, output: Any, targets: Any) -> None: ...

    def compute(self) -> Any:
        """A number, or several by name."""

    def reset(self) -> None: ...

    def state(self) -> Any:
        """Optional, with `merge`: what `update` has kept. A rank then sends this, and not a micro-batch's outputs."""

    def merge(self, state: Any) -> None:
        """Add the state of one micro-batch. They come in the split's order."""


class Logger(Protocol):
    """It runs on rank 0."""

    def log(self, update: int, split: str, values: Mapping[str, Any]) -> None: ...

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        """Optional: after each evaluation of a classifier."""

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        """Optional: after each evaluation of text generation. Each has its `prompt`, `text` and `references`."""

    def close(self) -> None: ...


@dataclass
class RunState:
    """The argument of every callback hook."""

    model: nn.Module
    optimizer: Optimizer  # That of the key `optimizer` or, where that is null, the first of `optimizers`.
    device: torch.device
    save_dir: Path
    rank: int
    world_size: int
    total_updates: int | None
    coordinator: Any  # Lockstep's own link between the ranks. A callback uses `barrier` and `request_stop`.
    update: int = 0  # From 1: the update being made, or the last one made.
    epoch: int = 0  # From 0: the epoch of that update.
    _batches: list[Batch] | Callable[[], list[Batch]] = field(default_factory=list)
    stop_requested: bool = False
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)  # By name; `optimizer` is "default".
    stepping: str = "default"  # In `before_step`: the name of the optimizer that is about to step.
    rule: Any = None

    @property
    def batches(self) -> list[Batch]:
        """This rank's micro-batches of that update. Images come back from the device only if they are asked for."""
        if callable(self._batches):
            self._batches = self._batches()
        return self._batches

    @batches.setter
    def batches(self, batches: list[Batch] | Callable[[], list[Batch]]) -> None:
        self._batches = batches

    def request_stop(self) -> None:
        """End training after this update, on every rank. One rank's request is enough."""
        self.stop_requested = True

    def barrier(self, name: str) -> None:
        """Wait until every rank has reached the barrier of this name."""
        self.coordinator.barrier(name)


class Callback(Protocol):
    """Each hook is optional, and runs on every rank. `state_dict()` and `load_state_dict(state)` let it resume."""

    def on_start(self, run: RunState) -> None:
        """At each start, after `load_state_dict`."""

    def on_epoch_start(self, run: RunState) -> None:
        """Before an epoch's first update. A resume in mid-epoch does not call it again."""

    def before_step(self, run: RunState) -> None:
        """Before each optimizer's step, with its gradients summed, unscaled and clipped."""

    def after_update(self, run: RunState) -> None:
        """After the optimizers' steps, before the schedulers'."""

    def on_epoch_end(self, run: RunState) -> None:
        """After an epoch's last update, before its evaluation."""

    def after_evaluation(self, run: RunState, split: str, values: Mapping[str, Any]) -> None: ...

    def on_end(self, run: RunState) -> None:
        """After the last evaluation of a run that finishes."""


class Step(Protocol):
    """What an update rule drives. Each call covers all micro-batches of the update, on all ranks."""

    number: int  # Of the update, from 1.
    model: nn.Module
    losses: Sequence[str]  # Their names.
    optimizers: Mapping[str, Optimizer]

    def backward(
        self, phase: str = "default", losses: Collection[str] | None = None, optimizers: Collection[str] | None = None
    ) -> None:
        """Replace all gradients by those of `losses`, for the parameters of `optimizers`. None means all."""

    def apply(self, optimizer: str = "default") -> None:
        """Clip that optimizer's gradients, and step it."""


class UpdateRule(Protocol):
    """Each method is optional. A rule that holds modules is a `torch.nn.Module`."""

    def update(self, step: Step) -> None:
        """Make the same calls on every rank. The default is one `backward`, then `apply` for each optimizer."""

    def forward(self, model: Any, batch: Batch, phase: str) -> Output | Tensor:
        """What the losses read, for one micro-batch in training. The default calls the model."""

    def evaluate(self, model: Any, batch: Batch) -> Output | Tensor:
        """What the losses, metrics and predictions read, in an evaluation. The default calls the model."""


def methods_of(contract: type) -> tuple[str, ...]:
    return tuple(name for name, value in vars(contract).items() if callable(value) and not name.startswith("_"))


def declares(module: Any, name: str, method: str = "forward") -> bool:
    """Whether the attribute `name` is true. It describes `method`, so a subclass that overrides that loses it."""
    for holder in (module, *type(module).__mro__):
        if name in vars(holder):
            return bool(getattr(module, name))
        if holder is not module and method in vars(holder):
            break
    return False


def implements(owner: Any, name: str) -> bool:
    """A method that is only inherited from a contract, or from `nn.Module`, does not count."""
    method = getattr(owner, name, None)
    return callable(method) and getattr(method, "__module__", "") not in (__name__, "torch.nn.modules.module")
