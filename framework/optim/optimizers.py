"""The optimizer, scheduler and loss scaler, and their state by parameter name."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.utils.console import log


@dataclass
class Optimization:
    train_module: nn.Module
    optimizer: Optimizer
    scheduler: Any | None
    scaler: torch.amp.GradScaler
    plateau_metric: str
    settings: dict[str, Any]  # The settings behind the rates. A resume compares them with the checkpoint's.

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0.0)

    @property
    def watches_validation(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not Optimizer.zero_grad:
            self.optimizer.zero_grad()
            return
        # What torch's own does, without the wrappers that take a twentieth of a small model's update.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def unscale(self) -> None:
        self.scaler.unscale_(self.optimizer)

    def step(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def advance_schedule(self, updates: int = 1) -> None:
        """Also after an update that the scaler skipped: the rate depends on the update's number alone."""
        if self.scheduler is None or self.watches_validation:
            return
        if updates == 1 and not self.scaler.is_enabled():
            self.scheduler.step()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            for _ in range(updates):
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        state, names = self.optimizer.state_dict(), self._names()
        return {
            "recipe": self.settings,
            "state": {names[index]: values for index, values in state["state"].items()},
            "groups": [
                {key: value for key, value in group.items() if key != "params"} for group in state["param_groups"]
            ],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], update: int) -> None:
        """Under changed settings, keep the moments, and take the rate that the new schedule gives at `update`."""
        unchanged = saved["recipe"] == self.settings
        groups = self.optimizer.state_dict()["param_groups"]
        if unchanged:
            # How the step is computed suits the device, which may be another one now.
            groups = [
                {**group, **{key: value for key, value in old.items() if key not in ("fused", "foreach", "capturable")}}
                for group, old in zip(groups, saved["groups"], strict=True)
            ]
        same_kind = saved["recipe"]["optimizer"]["_target_"] == self.settings["optimizer"]["_target_"]
        state = {index: saved["state"][name] for index, name in enumerate(self._names()) if name in saved["state"]}
        self.optimizer.load_state_dict({"state": state if same_kind else {}, "param_groups": groups})
        if saved["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(saved["scaler"])
        if not unchanged:
            self.advance_schedule(update)
        elif self.scheduler is not None:
            self.scheduler.load_state_dict(saved["scheduler"])
        before = float(saved["groups"][0].get("lr") or 0.0)
        if not math.isclose(before, self.rate):
            log.warning(
                f"The schedule has changed: the next update's rate was {before:.3g}, and is {self.rate:.3g}. "
                "The result will differ from that of a run that began with these settings."
            )

    def release(self) -> None:
        self.optimizer.state.clear()

    def _names(self) -> list[str]:
        """Of the parameters, in the order that numbers them in the optimizer's state dict."""
        names = {id(parameter): name for name, parameter in self.train_module.named_parameters()}
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        return [names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters)]
