"""An optimizer's clipping and step as one graph, with its learning rates in tensors so that it follows the schedule."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from framework.step.cuda_graphs.checks import compare, copies_of, restoring
from framework.step.cuda_graphs.passes import CHECKED_REPLAYS
from framework.step.transfer import tensors_in
from framework.utils.recorder import Recorder, Replay

_RECORDABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# A check needs the parameters' size this often: for the weights twice, the gradients, Adam's moments, and a difference.
_COPIES = 6


def is_recordable(optimizer: Optimizer) -> bool:
    """Only these fused steps are known to keep all their state on the device."""
    return type(optimizer) in _RECORDABLE and all(group.get("fused") for group in optimizer.param_groups)


class TensorRates:
    """Schedulers, callbacks and checkpoints go on seeing numbers: the tensors stand in only during a step."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._tensors: list[torch.Tensor] = []

    def refresh(self) -> None:
        groups = self._optimizer.param_groups
        self._tensors += [torch.zeros((), device=self._device) for _ in groups[len(self._tensors) :]]
        for tensor, group in zip(self._tensors, groups, strict=False):
            tensor.fill_(group["lr"])

    def frozen_settings(self) -> Hashable:
        """What a recorded step cannot follow, such as the momentum that OneCycleLR moves."""
        groups = self._optimizer.param_groups
        return repr([[value for name, value in group.items() if name not in ("lr", "params")] for group in groups])

    @contextmanager
    def in_place(self, recording: bool = False) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, tensor in zip(groups, self._tensors, strict=False):
            group.update({"lr": tensor, "capturable": True} if recording else {"lr": tensor})
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.clear()
                group.update(values)


class StepGraph:
    def __init__(self, recorder: Recorder, optimizer: Optimizer, rates: TensorRates, tolerance: float) -> None:
        self._recorder, self._optimizer, self._rates, self._tolerance = recorder, optimizer, rates, tolerance
        self._replay: Replay | None = None
        self._needs: Hashable = None
        self._checks, self._is_too_large = 0, False

    def replay_for(self, step: Callable[[], None]) -> Replay | None:
        """Return the graph that stands in for the step, or None if it has to run eagerly."""
        parameters = [own for group in self._optimizer.param_groups for own in group["params"] if own.grad is not None]
        # With several ranks, the parameters that have a gradient depend on the others' micro-batches too.
        needs = self._rates.frozen_settings(), tuple([own.grad.data_ptr() for own in parameters])
        if not parameters or self._is_too_large or (self._replay and needs != self._needs):
            return None
        if self._checks < CHECKED_REPLAYS:
            state = self._optimizer.state
            has_state = isinstance(self._optimizer, torch.optim.Adam) or self._optimizer.defaults.get("momentum")
            if has_state and any(parameter not in state for parameter in parameters):
                return None  # An eager step creates that state, outside the graphs' memory.
            self._is_too_large = not self._recorder.has_room(_COPIES * sum(own.nbytes for own in parameters))
            if self._is_too_large:
                return None  # Beside the passes of such a model, an eager step takes no longer.
            self._check(step, parameters)
            self._needs, self._checks = needs, self._checks + 1
        return self._replay

    def _check(self, step: Callable[[], None], parameters: list[torch.Tensor]) -> None:
        state = self._optimizer.state
        touched = [*parameters, *tensors_in([[own.grad, state.get(own)] for own in parameters])]
        with restoring(touched):
            with self._rates.in_place(), self._recorder.rehearsing():
                step()
            eager = copies_of(parameters)
        with restoring(touched) as before:
            if self._replay is None:
                with self._rates.in_place(recording=True):
                    self._replay = self._recorder.record(step)
            self._replay()
            compare("weights", parameters, eager, self._tolerance, before[: len(eager)])
