"""One optimizer with its scheduler, and their state by parameter name."""

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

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
    settings: dict[str, Any]  # Those behind the rates. A resume compares them with the checkpoint's.

    @property
    def key(self) -> str:
        return "optimizer" if self.name == DEFAULT else f"optimizers.{self.name}"

    @property
    def scheduler_key(self) -> str:
        return "scheduler" if self.name == DEFAULT else f"{self.key}.scheduler"

    @property
    def watches_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def rates(self) -> dict[str, float]:
        groups, prefix = self.optimizer.param_groups, "lr" if self.name == DEFAULT else f"lr/{self.name}"
        own = {f"{prefix}/{owner}": _rate(group) for owner, group in zip(self.owners, groups, strict=False) if owner}
        return {prefix: _rate(groups[0])} | own

    def clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not Optimizer.zero_grad:
            self.optimizer.zero_grad()
            return
        # What torch's own does, without the wrappers that take a twentieth of a small model's update.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def advance_schedule(self, steps: int, may_precede_step: bool) -> None:
        if self.scheduler is None or self.watches_validation:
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
            "state": {names[index]: values for index, values in state["state"].items()},
            "groups": [
                {key: value for key, value in group.items() if key != "params"} for group in state["param_groups"]
            ],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], parameter_names: Mapping[int, str], steps: int) -> None:
        """Under changed settings, keep the moments, and take the rate that the new schedule gives after `steps`."""
        unchanged = saved["recipe"] == self.settings
        groups = self.optimizer.state_dict()["param_groups"]
        if unchanged:
            # How the step is computed suits the device, which may be another one now.
            groups = [
                {**group, **{key: value for key, value in old.items() if key not in ("fused", "foreach", "capturable")}}
                for group, old in zip(groups, saved["groups"], strict=True)
            ]
        same_kind = saved["recipe"]["optimizer"]["_target_"] == self.settings["optimizer"]["_target_"]
        names = self._names(parameter_names)
        state = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
        self.optimizer.load_state_dict({"state": state if same_kind else {}, "param_groups": groups})
        if not unchanged:
            self.advance_schedule(steps, may_precede_step=True)
        elif self.scheduler is not None:
            self.scheduler.load_state_dict(saved["scheduler"])
        before, now = _rate(saved["groups"][0]), _rate(self.optimizer.param_groups[0])
        if not math.isclose(before, now):
            whose = "" if self.name == DEFAULT else f" of {self.key}"
            log.warning(
                f"The schedule{whose} has changed: the next update's rate was {before:.3g}, and is {now:.3g}. "
                "The result will differ from that of a run that began with these settings."
            )

    def _names(self, parameter_names: Mapping[int, str]) -> list[str]:
        """In the order that numbers the parameters in the optimizer's state dict."""
        return [parameter_names.get(id(parameter), f"#{index}") for index, parameter in enumerate(self.parameters())]


def _rate(group: Mapping[str, Any]) -> float:
    return float(group.get("lr") or 0.0)
