"""Reading the losses of a range test, in which the learning rate rises with each update.

The loss is flat at first, then falls, and then rises again. The rate at which it turns is too high to train with, so
the suggestion is a tenth of that. Medians are used throughout, since one hard batch must not pass for the turn.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

UNKNOWN_KEY = "the learning rate"  # Stands for the key of a rate that is written in the model's own code.
_WINDOWS = 16  # In the whole test. Over the default range, each spans about a factor of three.
_ROUND_DIGITS = (1, 2, 5, 10)


def window_for(updates: int) -> int:
    """Return how many updates are smoothed together. It is odd, so that a window has a middle."""
    return max(3, updates // _WINDOWS) | 1


def smoothed(losses: Sequence[float], window: int) -> list[float]:
    """Each window lies on both sides of its update, so that the curve does not lag behind the rate."""
    return [median(_around(losses, index, window)) for index in range(len(losses))]


def has_fallen(losses: Sequence[float], window: int) -> bool:
    first = losses[:window]
    return min(smoothed(losses, window)) < median(first) - 2 * _noise(first)


def has_diverged(losses: Sequence[float], window: int) -> bool:
    """Whether the loss has doubled, or has lost most of a clear gain, as that of a classifier that has collapsed."""
    if len(losses) < 2 * window:
        return False
    first, latest = median(losses[:window]), median(losses[-window:])
    gain = first - min(median(losses[start : start + window]) for start in range(0, len(losses) - window, window))
    has_doubled = latest > first + abs(first) + 2 * _noise(losses[:window])
    is_gain_clear = gain > 4 * max(_noise(losses[:window]), _noise(losses[-window:]))
    return has_doubled or (is_gain_clear and latest > first - gain / 4)


def turning_point(losses: Sequence[float], window: int) -> int:
    """The last update at which the smoothed loss is within the noise of its lowest value."""
    curve = smoothed(losses, window)
    lowest = curve.index(min(curve))
    limit = curve[lowest] + _noise(_around(losses, lowest, window))
    return max(index for index, loss in enumerate(curve) if loss <= limit)


def suggested_rate(turning_rate: float) -> float:
    """A tenth of it, rounded to 1, 2 or 5 times a power of ten, since the test can tell no more than that."""
    wanted = turning_rate / 10
    rounded = (float(f"{digit}e{math.floor(math.log10(wanted))}") for digit in _ROUND_DIGITS)
    return min(rounded, key=lambda rate: abs(math.log(rate / wanted)))


def _around(losses: Sequence[float], index: int, window: int) -> Sequence[float]:
    return losses[max(0, index - window // 2) : index + window // 2 + 1]


def _noise(losses: Sequence[float]) -> float:
    """How much the loss usually changes from one update to the next."""
    return median(abs(after - before) for before, after in pairwise(losses))
