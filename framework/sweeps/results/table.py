"""A sweep's results: one row for each setting, over its seeds and folds, best first."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from framework.run_folder.history import read_history
from framework.sweeps.grid import SEED, is_repeat
from framework.sweeps.ledger import Ledger, SweepFolder, Trial, text_of
from framework.utils.files import read_json

_NO_SCORES = ("update", "split", "lr", "num_samples")


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    scores: dict[str, float]  # By `split/metric`. For a trial that has not finished, the latest.
    progress: float | None


@dataclass(frozen=True)
class ResultRow:
    values: dict[str, Any]
    outcomes: list[Outcome]

    @property
    def is_final(self) -> bool:
        """A setting with a pruned seed is not final, since the mean of the others would flatter it."""
        return bool(self.states["finished"] and not self.states["pruned"])

    def scores(self, name: str) -> list[float]:
        """Finished seeds and unfinished ones are never averaged together."""
        counted = [item for item in self.outcomes if item.trial.state == "finished" or not self.is_final]
        return [item.scores[name] for item in counted if name in item.scores]

    def summary(self, name: str) -> tuple[float | None, float | None]:
        """The mean, and the standard deviation if there are several seeds. One diverged seed voids both."""
        scores = self.scores(name)
        if not scores or not all(map(math.isfinite, scores)):
            return None, None
        return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else None

    @property
    def states(self) -> Counter[str]:
        return Counter(outcome.trial.state for outcome in self.outcomes)


@dataclass(frozen=True)
class ResultTable:
    keys: list[str]  # These vary among the trials, apart from the seed and the fold.
    ranked_by: str
    rows: list[ResultRow]

    @property
    def score_names(self) -> list[str]:
        names = (name for row in self.rows for outcome in row.outcomes for name in outcome.scores)
        return list(dict.fromkeys([self.ranked_by, *names]))

    @property
    def outcomes(self) -> list[Outcome]:
        return sorted((outcome for row in self.rows for outcome in row.outcomes), key=lambda item: item.trial.name)

    def records(self) -> list[dict[str, Any]]:
        names = self.score_names
        return [
            {
                "values": row.values,
                "final": row.is_final,
                "mean": {name: row.summary(name)[0] for name in names},
                "std": {name: row.summary(name)[1] for name in names},
                "trials": [
                    {"name": item.trial.name, "seed": value_of(item.trial, SEED) or 0, "state": item.trial.state}
                    | {"fold": value_of(item.trial, "dataset.fold"), "cause": item.trial.cause, "scores": item.scores}
                    for item in row.outcomes
                ],
            }
            for row in self.rows
        ]


def build_table(ledger: Ledger, folder: SweepFolder) -> ResultTable:
    """Ranked on `val`, and never on `test`. With no `val` at all, by the training loss."""
    outcomes = [outcome_of(trial, folder) for trial in ledger.trials]
    keys = _varying_keys(ledger.trials)
    rows: dict[str, ResultRow] = {}
    for outcome in outcomes:
        values = {key: value_of(outcome.trial, key) for key in keys}
        rows.setdefault(text_of(list(values.values())), ResultRow(values, [])).outcomes.append(outcome)
    ranked_by, maximise = f"val/{ledger.ranking.metric}", ledger.ranking.maximise
    finished = [outcome for outcome in outcomes if outcome.trial.state == "finished"]
    if finished and not any(name.startswith("val/") for outcome in outcomes for name in outcome.scores):
        ranked_by, maximise = "train/loss", False

    def rank(row: ResultRow) -> tuple[bool, bool, float]:
        mean = row.summary(ranked_by)[0]
        return mean is None, not row.is_final, -(mean or 0) if maximise else mean or 0

    return ResultTable(keys, ranked_by, sorted(rows.values(), key=rank))


def value_of(trial: Trial, key: str) -> Any:
    """A trial from before `key` joined the grid has it among its settings, unless it is at its default."""
    return trial.values.get(key, trial.settings.get(key))


def _varying_keys(trials: list[Trial]) -> list[str]:
    """The grid's keys that vary; and if the config was edited between two starts, the keys that tell twins apart."""
    swept = [key for key in dict.fromkeys(key for trial in trials for key in trial.values) if not is_repeat(key)]
    twins: dict[str, list[Trial]] = {}
    for trial in trials:
        twins.setdefault(text_of([value_of(trial, key) for key in swept]), []).append(trial)
    edited = {
        key for group in twins.values() for key in _differing(group, {k for item in group for k in item.settings})
    }
    return [*_differing(trials, swept), *sorted(key for key in edited - {*swept} if not is_repeat(key))]


def _differing(trials: list[Trial], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({text_of(value_of(trial, key)) for trial in trials}) > 1]


def outcome_of(trial: Trial, folder: SweepFolder) -> Outcome:
    run = folder.run(trial)
    splits = read_json(run.result) if trial.state == "finished" else {}
    if "val" not in splits and trial.state != "failed":
        splits = {row["split"]: row for row in read_history(run.metrics)} | splits
    scores = {
        f"{split}/{name}": math.nan if value is None else value
        for split, values in splits.items()
        for name, value in values.items()
        if name not in _NO_SCORES and isinstance(value, int | float | None)
    }
    status = read_json(run.status) if trial.state == "running" else {}
    return Outcome(trial, scores, status["update"] / status["total_updates"] if status.get("total_updates") else None)
