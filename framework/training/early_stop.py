"""The best validation score so far, and how long ago it was."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.config.schema import EarlyStop
from framework.errors import ConfigError, suggest


@dataclass
class Best:
    update: int | None = None
    value: float | None = None
    evaluations_since: int = 0


def watched_value(values: Mapping[str, Any], name: str, setting: str) -> float:
    if not isinstance(values.get(name), int | float):
        numbers = [key for key, value in values.items() if isinstance(value, int | float)]
        raise ConfigError(f"{setting}: the evaluation has no single number '{name}'. {suggest(name, numbers)}")
    return float(values[name])


@dataclass
class EarlyStopping:
    settings: EarlyStop
    maximise: bool
    best: Best

    @property
    def is_on(self) -> bool:
        return self.settings.patience is not None

    @property
    def exhausted(self) -> bool:
        return self.settings.patience is not None and self.best.evaluations_since >= self.settings.patience

    def improves(self, values: Mapping[str, Any]) -> bool:
        value = watched_value(values, self.settings.metric, "training.early_stop.metric")
        if self.best.value is None:
            return not math.isnan(value)
        return (value - self.best.value if self.maximise else self.best.value - value) > self.settings.min_delta

    def observe(self, update: int, values: Mapping[str, Any]) -> None:
        if not self.is_on:
            return
        if self.improves(values):
            self.best = Best(update, values[self.settings.metric])
        else:
            self.best.evaluations_since += 1
