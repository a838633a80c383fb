"""What a run measured."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.utils.console import number


class Result(dict[str, dict[str, Any]]):
    """The content of `result.json`: split -> metric -> value. `save_dir` is the folder that holds it."""

    def __init__(self, splits: Mapping[str, dict[str, Any]], save_dir: Path) -> None:
        super().__init__(splits)
        self.save_dir = save_dir


def describe(values: Mapping[str, Any]) -> str:
    """Measured values on one line."""
    shown = {name: number(value) if isinstance(value, int | float) else str(value) for name, value in values.items()}
    return "  ".join(f"{name} {text if len(text) <= 24 else '[...]'}" for name, text in shown.items())


def describe_speed(figures: Mapping[str, float]) -> str:
    """A line of `speed.jsonl`."""
    units = {"samples_per_second": "samples/s", "tokens_per_second": "tokens/s", "peak_memory_gb": "GB peak"}
    return "  ".join(f"{number(figures[name], 3)} {unit}" for name, unit in units.items() if name in figures)
