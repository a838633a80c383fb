"""From a grid to the values of each trial."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.config.composition.overrides import plain
from framework.errors import ConfigError

MAX_TRIALS = 10_000
SEED = "training.seed"

Grid = Mapping[str | tuple[str, ...], Any]
Values = dict[str, Any]  # By dotted key.


@dataclass(frozen=True)
class Uniform:
    """Draws a number for a sweep, to four digits.

    Args:
        low: The smallest value.
        high: The largest value.
        integer: Whether it draws whole numbers, with both ends included.
    """

    low: float
    high: float
    integer: bool = False

    def at_quantile(self, quantile: float) -> float:
        value = self._between(self.low, self.high + self.integer, quantile)
        return min(max(math.floor(value) if self.integer else float(f"{value:.4g}"), self.low), self.high)

    def _between(self, low: float, high: float, quantile: float) -> float:
        return low + (high - low) * quantile

    def problem(self) -> str | None:
        are_numbers = all(isinstance(end, int | float) and math.isfinite(end) for end in (self.low, self.high))
        return None if are_numbers and self.low < self.high else "needs two numbers, the lower one first"


class LogUniform(Uniform):
    """Draws a number for a sweep, so that each factor of ten is equally likely."""

    def _between(self, low: float, high: float, quantile: float) -> float:
        return float(low * (high / low) ** quantile)

    def problem(self) -> str | None:
        return super().problem() or (None if self.low > 0 else "needs ends above zero")


@dataclass(frozen=True)
class Choice:
    """Draws one of several values for a sweep.

    Args:
        options: The values.
    """

    options: Sequence[Any]

    def at_quantile(self, quantile: float) -> Any:
        return self.options[int(quantile * len(self.options))]

    def problem(self) -> str | None:
        return None if _is_list(self.options) and len(self.options) else "needs a list that is not empty"


def expand(grid: Grid, seeds: int | Sequence[int] | None, draws: int | None) -> list[Values]:
    """Every combination of the lists, for each draw and each seed. Seeds vary fastest."""
    random = {key: value for key, value in grid.items() if isinstance(value, Uniform | Choice)}
    axes = [(key, options_of(key, value)) for key, value in grid.items() if key not in random]
    if seeds is not None:
        axes.append((SEED, options_of(SEED, range(seeds) if isinstance(seeds, int) else seeds)))
    _check_keys([*random, *(key for key, _ in axes)])
    _check_draws(random, draws)
    size = (draws or 1) * math.prod(len(options) for _, options in axes)
    if size > MAX_TRIALS:
        raise ConfigError(
            f"The grid has {size:,} trials, and a sweep takes {MAX_TRIALS:,} at most. Draw a sample of it."
        )
    combinations = list(itertools.product(*([named(key, option) for option in options] for key, options in axes)))
    drawn = [[named(key, law.at_quantile(_quantile(key, n))) for key, law in random.items()] for n in range(draws or 1)]
    return [
        {key: value for part in (*parts, *combination) for key, value in part.items()}
        for parts in drawn
        for combination in combinations
    ]


def is_repeat(key: object) -> bool:
    """Whether trials that differ only in this key measure one setting again: a seed, or a fold."""
    return key == SEED or (isinstance(key, str) and key.startswith("dataset.") and key.endswith(".fold"))


def _quantile(key: object, number: int) -> float:
    """Hash only the key and the draw's number, so that more draws or keys leave the earlier values alone."""
    return int.from_bytes(hashlib.blake2b(repr((key, number)).encode(), digest_size=6).digest()) / 2**48


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def options_of(key: str | tuple[str, ...], value: Any) -> Sequence[Any]:
    if not _is_list(value):
        return [value]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    options = value if isinstance(value, range) else list(itertools.islice(value, MAX_TRIALS + 1))
    if not options:
        raise ConfigError(f"grid: {key}: has no values. For the empty list as a value, write [[]].")
    return options[: MAX_TRIALS + 1] if isinstance(options, range) and options[10**15 :] else options


def named(key: str | tuple[str, ...], value: Any) -> Values:
    value = plain(value)
    if isinstance(key, str):
        return {key: value}
    if not isinstance(value, list) or len(value) != len(key):
        raise ConfigError(f"grid: {', '.join(key)}: these keys vary together, so {value!r} needs {len(key)} values.")
    return dict(zip(key, value, strict=True))


def _check_keys(keys: list[Any]) -> None:
    names = [name for key in keys for name in (key if isinstance(key, tuple) else [key])]
    for name in names:
        if not isinstance(name, str):
            raise ConfigError(f"grid: {name!r} is no key. Write a dotted name, such as 'optimizer.lr'.")
        if names.count(name) > 1:
            how = ", once by `seeds`" if name == SEED else ""
            raise ConfigError(f"grid: {name} is given twice{how}. Remove one.")
        if name in ("env.save_dir", "run_type"):
            raise ConfigError(f"grid: {name} cannot vary: each trial trains, in a folder that the sweep names.")


def _check_draws(random: Mapping[Any, Uniform | Choice], draws: int | None) -> None:
    for key, law in random.items():
        if problem := law.problem():
            raise ConfigError(f"grid: {key}: {type(law).__name__} {problem}.")
        if not isinstance(draws, int) or draws < 1:
            raise ConfigError(f"grid: {key} is drawn at random, so say how often, with draws=N or --draws=N.")
    if draws is not None and not random:
        raise ConfigError("draws is set, but nothing in the grid is random. Remove it, or use Uniform or Choice.")
