"""What a run folder says of its run, with no code run and no data read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from framework.config.projects import DEFAULTS
from framework.config.run_hash import flatten
from framework.config.yaml_file import read_yaml
from framework.errors import ConfigError
from framework.reports.charts import Chart, Series, line_chart
from framework.run_folder.history import read_history
from framework.run_folder.public_settings import public_settings, public_text
from framework.run_folder.status import read_status
from framework.utils.files import RunFolder, read_json

MOST_CURVES, _MOST_CHARTS = 8, 36
_NO_SCORES = ("update", "split", "num_samples")


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    state: str
    progress: str
    error: str | None
    settings: dict[str, Any]  # All, by dotted key.
    changed: dict[str, Any]  # These decide the result, and are not at their default.
    results: dict[str, dict[str, Any]]  # By split. Until the run has finished, the latest.
    history: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        if not (status := read_status(folder)):
            raise ConfigError(f"{folder.root} is not a run folder or a sweep's: it has no status.json or sweep.json.")
        settings, defaults = public_settings(folder), flatten(read_yaml(DEFAULTS).content)
        deciding = read_json(folder.record).get("settings", {})
        changed = {key: own for key, own in settings.items() if key in deciding and own != defaults.get(key)}
        history = read_history(folder.metrics)
        latest = {row["split"]: row for row in history if row["split"] != "train"}
        results = read_json(folder.result) if status["state"] == "finished" else latest
        progress = f"update {status['update']:,}" + (f" of {total:,}" if (total := status.get("total_updates")) else "")
        error = status.get("error") and public_text(folder, status["error"])
        scores = {split: _numbers(values) for split, values in results.items()}
        return cls(name, folder, status["state"], progress, error, settings, changed, scores, history)

    def curve(self, metric: str, split: str) -> list[tuple[float, float]]:
        return [(row["update"], row[metric]) for row in self.history if row["split"] == split and metric in row]

    def metrics(self, split: str) -> list[str]:
        return list({name: None for row in self.history if row["split"] == split for name in _numbers(row)})


def curves_of_one(run: Run) -> list[Chart]:
    names = sorted(dict.fromkeys([*run.metrics("train"), *run.metrics("val")]), key=_is_about_steps)
    splits = list(enumerate(("train", "val")))
    charts = [line_chart(name, [Series(split, run.curve(name, split), n) for n, split in splits]) for name in names]
    speeds = read_history(run.folder.speed)
    for name in dict.fromkeys(name for row in speeds for name in _numbers(row)):
        charts.append(line_chart(name, [Series("", [(row["update"], row[name]) for row in speeds if name in row])]))
    return list(filter(None, charts))[:_MOST_CHARTS]


def curves_of_several(runs: Sequence[Run]) -> list[Chart]:
    runs = runs[:MOST_CURVES]
    pairs = dict.fromkeys([*(("val", name) for run in runs for name in run.metrics("val")), ("train", "loss")])
    charts = (
        line_chart(f"{split} {name}", [Series(run.name, run.curve(name, split), n) for n, run in enumerate(runs)])
        for split, name in pairs
    )
    return list(filter(None, charts))[:_MOST_CHARTS]


def _is_about_steps(name: str) -> bool:
    return name.partition("/")[0] in ("lr", "grad_norm")


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: own for name, own in values.items() if name not in _NO_SCORES and isinstance(own, int | float | None)}
