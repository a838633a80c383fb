"""Reading the losses of a range test, in which the learning rate rises with each update.

The loss is flat at first, then falls, and then rises again. The rate at which it turns is already too high to train
with, so the suggestion is a tenth of that.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_WINDOWS = 16  # In the whole test. Over the default range, each spans about a factor of three.
_ROUND_DIGITS = (1, 2, 5, 10)
_SURE = 4  # Standard errors, for a change that is no accident of the batches.


def window_for(updates: int) -> int:
    """How many updates are averaged. It is odd, so that a window has a middle."""
    return max(3, updates // _WINDOWS) | 1


def smoothed(losses: Sequence[float], window: int) -> list[float]:
    """Each loss is averaged with those on both sides of it, so that the curve does not lag behind the rate."""
    return [fmean(_around(losses, index, window)) for index in range(len(losses))]


def has_diverged(losses: Sequence[float], window: int) -> bool:
    """Whether the latest losses are twice the first ones, and their difference is no noise."""
    if len(losses) < 2 * window:
        return False
    first = losses[:window]
    return fmean(losses[-window:]) > fmean(first) + abs(fmean(first)) + _SURE * _error_of_mean(first)


def turning_point(losses: Sequence[float], window: int) -> int:
    """The last update at which the smoothed loss is within one standard error of its lowest value."""
    curve = smoothed(losses, window)
    lowest = curve.index(min(curve))
    limit = curve[lowest] + _error_of_mean(_around(losses, lowest, window))
    return max(index for index, loss in enumerate(curve) if loss <= limit)


def has_fallen(losses: Sequence[float], window: int) -> bool:
    first = losses[:window]
    return min(smoothed(losses, window)) < fmean(first) - _SURE * _error_of_mean(first)


def suggested_rate(turning_rate: float) -> float:
    """A tenth of it, rounded to 1, 2 or 5 times a power of ten, since the test can tell no more than that."""
    wanted = turning_rate / 10
    rounded = (float(f"{digit}e{math.floor(math.log10(wanted))}") for digit in _ROUND_DIGITS)
    return min(rounded, key=lambda rate: abs(math.log(rate / wanted)))


def _around(losses: Sequence[float], index: int, window: int) -> Sequence[float]:
    return losses[max(0, index - window // 2) : index + window // 2 + 1]


def _error_of_mean(losses: Sequence[float]) -> float:
    return stdev(losses) / math.sqrt(len(losses))
