"""One optimizer with its scheduler, and their state by parameter name."""

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.errors import SettingError
from framework.optim import wrapped
from framework.utils.console import log

DEFAULT = "default"  # The name of the optimizer under the key `optimizer`.


@dataclass
class ScheduledOptimizer:
    name: str
    optimizer: Optimizer
    scheduler: Any | None
    by_epoch: bool  # Whether the scheduler steps once an epoch, and not once an update.
    plateau_metric: str
    clip_norm: float | None
    owners: list[str]  # For each parameter group, its key in `parameter_groups.lr`, or "".
    settings: dict[str, Any]  # These decide the rates. A resume compares them with the checkpoint's.
    _awaiting_groups: tuple[Mapping[str, Any], Mapping[int, str], int] | None = None

    def __post_init__(self) -> None:
        self._first_counters = self._counters()

    @property
    def key(self) -> str:
        return "optimizer" if self.name == DEFAULT else f"optimizers.{self.name}"

    @property
    def scheduler_key(self) -> str:
        return "scheduler" if self.name == DEFAULT else f"{self.key}.scheduler"

    @property
    def watches_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau) or self._scheduler_takes in ("metrics", "metric")

    @cached_property
    def _scheduler_takes(self) -> str | None:
        """The argument that its `step` insists on, if any."""
        parameters = inspect.signature(self.scheduler.step).parameters.values() if self.scheduler else ()
        return next((item.name for item in parameters if item.default is item.empty), None)

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def rates(self) -> dict[str, float]:
        groups, prefix = self.optimizer.param_groups, "lr" if self.name == DEFAULT else f"lr/{self.name}"
        rates = {prefix: _rate(groups[0])}
        for owner, group in zip(self.owners, groups, strict=False):
            if owner:  # Its first group is its highest layer.
                rates.setdefault(f"{prefix}/{owner}", _rate(group))
        return rates

    def clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not Optimizer.zero_grad:
            self.optimizer.zero_grad()
            return
        # What torch's own does, without the wrappers that take a twentieth of a small model's update.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def advance_schedule(self, steps: int, done: int, may_precede_step: bool) -> None:
        """Step the scheduler `steps` times, which makes `done` steps in all."""
        if self.scheduler is None or self.watches_validation:
            return
        if self._scheduler_takes == "epoch":  # timm's, which count either in `step` or in `step_update`.
            self.scheduler.step(done)
            if hasattr(self.scheduler, "step_update"):
                self.scheduler.step_update(done)
            return
        if steps == 1 and not may_precede_step:
            self.scheduler.step()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            for _ in range(steps):
                self.scheduler.step()

    def state_dict(self, parameter_names: Mapping[int, str]) -> dict[str, Any]:
        state, names = self.optimizer.state_dict(), self._names(parameter_names)
        return {
            "recipe": self.settings,
            "state": {names[index]: values for index, values in state["state"].items() if isinstance(index, int)},
            "of no parameter": {key: value for key, value in state["state"].items() if not isinstance(key, int)},
            "counters": dict(self._counters().items() - self._first_counters.items()),
            "inner": wrapped.state_dict(self.optimizer, parameter_names),
            "groups": [
                {key: value for key, value in group.items() if key != "params"} for group in state["param_groups"]
            ],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], parameter_names: Mapping[int, str], steps: int) -> None:
        """Under changed settings, keep the moments, and take the rate that the new schedule gives after `steps`."""
        unchanged = _comparable(saved["recipe"]) == _comparable(self.settings)
        groups = self.optimizer.state_dict()["param_groups"]
        self._awaiting_groups = (
            (saved, parameter_names, steps) if unchanged and len(saved["groups"]) > len(groups) else None
        )
        if unchanged:
            # How the step is computed suits the device, which may be another one now.
            groups = [
                {**group, **{key: value for key, value in old.items() if key not in ("fused", "foreach", "capturable")}}
                for group, old in zip(groups, saved["groups"][: len(groups)], strict=True)
            ]
        same_kind = saved["recipe"]["optimizer"]["_target_"] == self.settings["optimizer"]["_target_"]
        names = self._names(parameter_names)
        state = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
        state |= saved.get("of no parameter", {})
        with wrapped.loading(self.optimizer, saved.get("inner", {}) if same_kind else {}, parameter_names):
            self.optimizer.load_state_dict({"state": state if same_kind else {}, "param_groups": groups})
        if same_kind:
            vars(self.optimizer).update(saved.get("counters", {}))
        if not unchanged:
            self.advance_schedule(steps, steps, may_precede_step=True)
        elif self.scheduler is not None:
            self.scheduler.load_state_dict(saved["scheduler"])
        before, now = _rate(saved["groups"][0]), _rate(self.optimizer.param_groups[0])
        if not math.isclose(before, now):
            whose = "" if self.name == DEFAULT else f" of {self.key}"
            log.warning(
                f"The schedule{whose} has changed: the next update's rate was {before:.3g}, and is {now:.3g}. "
                "The result will differ from that of a run that began with these settings."
            )

    def restore_added_groups(self) -> None:
        """Restore the groups that callbacks add, once they have started and so have added them again."""
        if self._awaiting_groups:
            self.load_state_dict(*self._awaiting_groups)
        if self._awaiting_groups:
            message = "had a parameter group that was added during the run, and a resume would lose it."
            raise SettingError(self.key, f"{message} Add it in a callback's on_start, which runs at each start.")

    def _counters(self) -> dict[str, int]:
        """Some optimizers count their steps in an attribute, which their state dict leaves out."""
        return {name: value for name, value in vars(self.optimizer).items() if type(value) is int}

    def _names(self, parameter_names: Mapping[int, str]) -> list[str]:
        """Return the parameters' names, in the order that numbers them in the optimizer's state dict."""
        return [parameter_names.get(id(parameter), f"#{index}") for index, parameter in enumerate(self.parameters())]


def _comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the scheduler's keys that move none of its rates."""
    scheduler = {"interval": "update", **(settings["scheduler"] or {}), "keeps_changes": None}
    return {**settings, "scheduler": scheduler}


def _rate(group: Mapping[str, Any]) -> float:
    return float(group.get("lr") or 0.0)
