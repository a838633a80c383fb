"""Whether a trial is to be given up. Its rank 0 asks after each validation, so this needs no other process."""

import math
from typing import Any

from framework.errors import ConfigError, suggest
from framework.run_folder.history import read_history
from framework.sweeps.algorithms import Algorithm, build, quiet_optuna
from framework.sweeps.grid import is_repeat
from framework.sweeps.ledger import Ledger, SweepFolder, Trial
from framework.utils.files import read_json

_WITH_RUNGS = ("halving", "hyperband")  # They note a trial's score only when they are asked about it.


def val_curve(folder: SweepFolder, trial: Trial, metric: str) -> list[float]:
    """The scores of a trial's validations. They are a pruner's steps, from 1, so trials of any batch size compare."""
    rows = [row for row in read_history(folder.run(trial).metrics) if row["split"] == "val"]
    if rows and not isinstance(rows[0].get(metric, ""), int | float | None):
        names = [name for name, value in rows[0].items() if isinstance(value, float)]
        raise ConfigError(f"metric: val has no number called '{metric}'. {suggest(metric, names)}")
    return [math.nan if row.get(metric) is None else row[metric] for row in rows]


class Pruner:
    """It compares a trial with those of the same seed and fold."""

    def __init__(self, folder: str, trial: str, algorithm: Algorithm) -> None:
        self._folder, self._name, self._algorithm = SweepFolder(folder), trial, algorithm
        self._study: Any = None
        self._followed: dict[str, tuple[Any, int]] = {}  # Optuna's trial, and the steps that it has.
        self._ended: set[str] = set()

    def __call__(self) -> bool:
        ledger = self._folder.read()
        (own,) = [trial for trial in ledger.trials if trial.name == self._name]
        peers = [trial for trial in ledger.trials if trial.study == own.study]
        if any(_setting(trial) == _setting(own) and self._state(trial) == "pruned" for trial in peers):
            return True  # With one seed or fold gone, the setting can no longer be ranked.
        rivals = [trial for trial in peers if _repeat(trial) == _repeat(own)]
        with quiet_optuna() as optuna:
            self._study = self._study or self._new_study(optuna, ledger)
            for trial in (trial for trial in rivals if trial.name not in self._followed):
                self._followed[trial.name] = self._study.ask(), 0
            for trial in sorted(rivals, key=lambda trial: trial is own):
                if trial.name not in self._ended:
                    self._catch_up(trial, ledger.ranking.metric)
            return bool(self._followed[self._name][0].should_prune())

    def _new_study(self, optuna: Any, ledger: Ledger) -> Any:
        return optuna.create_study(
            study_name="lockstep",  # Hyperband draws a trial's bracket from this and the trial's number.
            direction="maximize" if ledger.ranking.maximise else "minimize",
            sampler=optuna.samplers.RandomSampler(0),
            pruner=build("pruner", self._algorithm),
        )

    def _catch_up(self, trial: Trial, metric: str) -> None:
        state, (followed, steps) = self._state(trial), self._followed[trial.name]
        curve = val_curve(self._folder, trial, metric)
        for step, score in enumerate(curve[steps:], steps + 1):
            followed.report(score, step)
            is_to_be_judged = trial.name == self._name and step == len(curve)  # A second question skips the rung.
            if self._algorithm["name"] in _WITH_RUNGS and not is_to_be_judged:
                followed.should_prune()
        self._followed[trial.name] = followed, max(steps, len(curve))
        if state == "finished" and curve:
            self._study.tell(followed, curve[-1])
        if state in ("finished", "pruned"):
            self._ended.add(trial.name)

    def _state(self, trial: Trial) -> str | None:
        return read_json(self._folder.run(trial).status).get("state")


def _setting(trial: Trial) -> dict[str, Any]:
    return {key: value for key, value in trial.settings.items() if not is_repeat(key)}


def _repeat(trial: Trial) -> dict[str, Any]:
    return {key: value for key, value in trial.settings.items() if is_repeat(key)}
