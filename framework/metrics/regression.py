"""How far predictions lie from their targets, in the targets' units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class _Sums(NamedTuple):
    """The sums of each target. Deviations are from the mean so far, since a plain sum of squares would cancel."""

    samples: int = 0
    squared: Any = 0.0
    absolute: Any = 0.0
    mean: Any = 0.0
    deviations: Any = 0.0


class _Error:
    """The base of the metrics of a regression. Of several targets, it gives each as `name/target`, and their mean.

    Args:
        target_names: The names of the targets. The dataset fills it in.
    """

    higher_is_better = False

    def __init__(self, target_names: Sequence[str] = ()) -> None:
        self._names = target_names
        self.reset()

    def reset(self) -> None:
        self._sums = _Sums()

    def update(self, scores: Tensor, targets: Tensor) -> None:
        true, given = (part.double().numpy().reshape(-1, len(self._names) or 1) for part in (targets, scores))
        errors, mean = given - true, true.mean(0)
        self.merge(_Sums(len(true), (errors**2).sum(0), abs(errors).sum(0), mean, ((true - mean) ** 2).sum(0)))

    def state(self) -> _Sums:
        return self._sums

    def merge(self, state: _Sums) -> None:
        old, samples, shift = self._sums, self._sums.samples + state.samples, state.mean - self._sums.mean
        mean = old.mean + shift * state.samples / samples
        deviations = old.deviations + state.deviations + shift**2 * old.samples * state.samples / samples
        self._sums = _Sums(samples, old.squared + state.squared, old.absolute + state.absolute, mean, deviations)

    def compute(self) -> float | dict[str, float]:
        values = self._values(self._sums)
        if len(values) == 1:
            return float(values[0])
        return {"": float(values.mean()), **dict(zip(self._names, values.tolist(), strict=True))}

    def _values(self, sums: _Sums) -> Any:
        raise NotImplementedError


class RMSE(_Error):
    """The root of the mean squared error."""

    def _values(self, sums: _Sums) -> Any:
        return np.sqrt(sums.squared / sums.samples)


class MAE(_Error):
    """The mean absolute error."""

    def _values(self, sums: _Sums) -> Any:
        return sums.absolute / sums.samples


class R2(_Error):
    """The share of the targets' variance that is explained. Where they do not vary it is 0, or 1 with no error."""

    higher_is_better = True

    def _values(self, sums: _Sums) -> Any:
        return 1 - np.divide(sums.squared, sums.deviations, out=np.sign(sums.squared), where=sums.deviations > 0)
