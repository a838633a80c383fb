"""A run's optimizers, by name, and the loss scaler that they share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.optim.clipping import clip_gradients, gradient_norm
from framework.optim.direct_adam import step_directly
from framework.optim.modes import with_modes
from framework.optim.scheduled import DEFAULT, ScheduledOptimizer


class Optimizers:
    def __init__(self, root: nn.Module, named: dict[str, ScheduledOptimizer], scaler: torch.amp.GradScaler) -> None:
        self._root, self.named, self.scaler = root, named, scaler
        self._stepped: set[str] = set()  # Since the loss scale was last updated.

    @property
    def first(self) -> Optimizer:
        return next(iter(self.named.values())).optimizer

    def rates(self) -> dict[str, float]:
        """Return the learning rates by their names in the log."""
        return {name: rate for item in self.named.values() for name, rate in item.rates().items()}

    def gradient_norms(self, name: str) -> dict[str, Tensor]:
        """Return one optimizer's norm by its name in the log, if it has gradients. Call it before they are unscaled."""
        gradients = [parameter.grad for parameter in self.named[name].parameters() if parameter.grad is not None]
        if not gradients:
            return {}
        norm = gradient_norm(gradients).detach().float()
        return {"grad_norm" if name == DEFAULT else f"grad_norm/{name}": norm / self.scaler.scale(norm.new_ones(()))}

    def parameters_outside(self, names: Collection[str]) -> list[Tensor]:
        return [parameter for name, item in self.named.items() if name not in names for parameter in item.parameters()]

    def clear_gradients(self) -> None:
        for item in self.named.values():
            item.clear_gradients()

    def prepare_to_step(self, names: Collection[str]) -> None:
        """The scaler lets an optimizer step once for each scale, so a second step in one update needs a new one."""
        if not self._stepped.isdisjoint(names):
            self.update_scale()

    def step(self, name: str, before_step: Callable[[str], None] | None) -> None:
        item, is_scaled = self.named[name], self.scaler.is_enabled()
        if is_scaled and all(parameter.grad is None for parameter in item.parameters()):
            return  # The scaler refuses an optimizer with no gradient.
        if before_step or item.clip_norm:
            self.scaler.unscale_(item.optimizer)
        self.clip(name)
        if before_step:
            before_step(name)
        if isinstance(item.optimizer, torch.optim.SparseAdam):  # Most backends sum gradients as dense ones.
            for parameter in (own for own in item.parameters() if own.grad is not None and not own.grad.is_sparse):
                parameter.grad = parameter.grad.to_sparse(1)  # type: ignore[union-attr]
        if is_scaled or not step_directly(item.optimizer):
            self.scaler.step(item.optimizer)
        if is_scaled:
            self._stepped.add(name)

    def clip(self, name: str) -> None:
        if limit := self.named[name].clip_norm:
            others = set(map(id, self.parameters_outside([name])))
            # In the module's order, which decides how the norm rounds.
            clip_gradients([p for p in self._root.parameters() if id(p) not in others], limit)

    def enter_training_mode(self) -> None:
        for optimizer in with_modes(item.optimizer for item in self.named.values()):
            optimizer.train()

    def update_scale(self) -> None:
        if self._stepped:
            self.scaler.update()
            self._stepped.clear()

    def advance_schedules(self, update: int, epochs: int, ends_epoch: bool) -> None:
        """Advance even if an optimizer did not step, since a rate depends on the update's number alone."""
        for item in self.named.values():
            if ends_epoch or not item.by_epoch:
                may_precede_step = update == 1 or item.by_epoch or self.scaler.is_enabled()
                item.advance_schedule(1, epochs if item.by_epoch else update, may_precede_step)

    def state_dict(self) -> dict[str, Any]:
        """Two keys of a checkpoint."""
        names = self._parameter_names()
        states = {
            name: item.state_dict(names) | {"scaler": self.scaler.state_dict()} for name, item in self.named.items()
        }
        return {"optimization": states.pop(DEFAULT, None), "optimizers": states}

    def load_state_dict(self, saved: Mapping[str, Any], update: int, epoch: int) -> None:
        """An optimizer that the checkpoint lacks, as under `resume=force`, joins its schedule where the run is."""
        states, names = {DEFAULT: saved["optimization"], **saved.get("optimizers", {})}, self._parameter_names()
        for name, item in self.named.items():
            steps = epoch if item.by_epoch else update
            if not (state := states.get(name)):
                item.advance_schedule(steps, steps, may_precede_step=True)
                continue
            item.load_state_dict(state, names, steps)
            if state["scaler"] and self.scaler.is_enabled():
                self.scaler.load_state_dict(state["scaler"])

    def release(self) -> None:
        for item in self.named.values():
            item.optimizer.state.clear()

    def _parameter_names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self._root.named_parameters()}
