"""The mean reward of a split's generated texts."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


class MeanReward:
    """Gives the weighted sum of `rewards`, and each of them without its weight, as means over a split's prompts."""

    higher_is_better = needs_rewards = True
    output_key, target_key = ("reward", "rewards"), "references"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._scores: list[dict[str, float]] = []

    def update(self, scores: tuple[Sequence[float], Sequence[Mapping[str, float]]], references: Any) -> None:
        self._scores += [{"": total, **parts} for total, parts in zip(*scores, strict=True)]

    def compute(self) -> dict[str, float]:
        return {name: fmean(own[name] for own in self._scores) for name in self._scores[0]}
