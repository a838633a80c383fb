"""A grid as a space for a sampler to draw from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.config.run_hash import digest
from framework.errors import ConfigError
from framework.sweeps.algorithms import Algorithm, build, quiet_optuna
from framework.sweeps.grid import (
    MAX_TRIALS,
    Choice,
    Grid,
    LogUniform,
    Uniform,
    Values,
    expand,
    is_repeat,
    named,
    options_of,
)

Point = dict[str, Any]  # By a key's name: a number, or the place of an option.


class Observation(NamedTuple):
    point: Point
    state: str  # Optuna's: COMPLETE, PRUNED or RUNNING.
    score: float | None
    curve: Sequence[float]


class Space:
    """As in Hydra's Optuna sweeper, a list is a choice. Each draw runs on all the seeds and folds."""

    def __init__(self, grid: Grid, seeds: int | Sequence[int] | None, draws: int | None) -> None:
        if type(draws) is not int or draws < 1:
            raise ConfigError("sampler: say how many settings it is to try, with draws=N or --draws=N.")
        self.draws = draws
        self._laws: dict[Any, Uniform | Choice] = {
            key: law if isinstance(law, Uniform | Choice) else Choice(options_of(key, law))
            for key, law in grid.items()
            if not is_repeat(key)
        }
        if not self._laws:
            raise ConfigError(
                "sampler: nothing is to be drawn. Give a key a range, as in 'optimizer.lr=interval(0,1)'."
            )
        repeated = {key: values for key, values in grid.items() if is_repeat(key)}
        expand(self._laws | repeated, seeds, min(draws, MAX_TRIALS + 1))  # It checks the keys, ranges and size.
        self._repeats = expand(repeated, seeds, None)

    def __repr__(self) -> str:
        return repr(sorted(self._laws.items(), key=repr))

    @property
    def repeats(self) -> int:
        return len(self._repeats)

    def trials_at(self, point: Point) -> list[Values]:
        values: Values = {}
        for key, law in self._laws.items():
            values |= named(key, law.options[point[_name(key)]] if isinstance(law, Choice) else point[_name(key)])
        return [values | repeat for repeat in self._repeats]

    def probes(self) -> list[Values]:
        """Give trials for each option and both ends of each range, so that a mistake shows before any trial runs."""
        ends = {
            _name(key): range(len(law.options)) if isinstance(law, Choice) else (law.low, law.high)
            for key, law in self._laws.items()
        }
        # Off the very middle, which may be a whole number where the others are not.
        middle = {
            _name(key): 0 if isinstance(law, Choice) else law.at_quantile(0.4142) for key, law in self._laws.items()
        }
        others = [self.trials_at(middle | {name: end})[0] for name in ends for end in ends[name]]
        return [*self.trials_at(middle), *others]

    def draw(self, sampler: Algorithm, maximise: bool, seen: Sequence[Observation]) -> Point:
        """Draw from these arguments alone, so that a search that is continued draws as an unbroken one would."""
        seed = int(digest([sampler.get("seed", 0), len(seen)]), 16)
        with quiet_optuna() as optuna:
            laws = {_name(key): _distribution(optuna.distributions, law) for key, law in self._laws.items()}
            study = optuna.create_study(
                direction="maximize" if maximise else "minimize", sampler=build("sampler", sampler | {"seed": seed})
            )
            if sampler["name"] == "gp":
                seen = _with_failures_last(seen, maximise)
            study.add_trials(
                optuna.trial.create_trial(
                    state=optuna.trial.TrialState[item.state],
                    value=item.score,
                    params=item.point,
                    distributions=laws,
                    intermediate_values=dict(enumerate(item.curve, 1)),
                )
                for item in seen
            )
            drawn = study.ask(laws).params
        return {_name(key): _rounded(drawn[_name(key)], law) for key, law in self._laws.items()}


def _with_failures_last(seen: Sequence[Observation], maximise: bool) -> list[Observation]:
    """Optuna's Gaussian process reads only complete trials, and would draw a point that failed again and again."""
    scores = [item.score for item in seen if item.score is not None]
    if not scores:
        return list(seen)
    margin = (max(scores) - min(scores)) / 2 or 1.0
    worst = min(scores) - margin if maximise else max(scores) + margin
    return [Observation(item.point, "COMPLETE", worst, ()) if item.state == "PRUNED" else item for item in seen]


def _name(key: str | tuple[str, ...]) -> str:
    return key if isinstance(key, str) else ",".join(key)


def _distribution(distributions: Any, law: Uniform | Choice) -> Any:
    if isinstance(law, Choice):
        return distributions.CategoricalDistribution(range(len(law.options)))
    if law.integer:
        return distributions.IntDistribution(math.ceil(law.low), math.floor(law.high), log=isinstance(law, LogUniform))
    return distributions.FloatDistribution(law.low, law.high, log=isinstance(law, LogUniform))


def _rounded(value: float, law: Uniform | Choice) -> float:
    return value if isinstance(law, Choice) or law.integer else min(max(float(f"{value:.4g}"), law.low), law.high)
