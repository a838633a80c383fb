"""Cross-entropy's mean over tokens or class weights, taken over the whole batch when a step sees only a part."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SIGNATURES = {function: inspect.signature(function) for function in (functional.cross_entropy, functional.nll_loss)}


class TargetCounts(TorchFunctionMode):
    """Notes the divisor of each such mean. With `divisors`, one for each call in turn, it divides by those instead."""

    def __init__(self, samples: int, divisors: Sequence[float] = ()) -> None:
        super().__init__()
        self._samples, self._divisors = samples, divisors
        self.counts: list[float] = []
        self.is_by_sample = True  # Whether every divisor is the number of samples, whatever the batch holds.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SIGNATURES:
            return func(*args, **(kwargs or {}))
        bound = _SIGNATURES[func].bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        target, weight, ignored = (bound.arguments[name] for name in ("target", "weight", "ignore_index"))
        if bound.arguments["reduction"] != "mean" or target.is_floating_point():
            return func(**bound.arguments)
        kept, turn = target[target != ignored], len(self.counts)
        self.counts.append(float(len(kept) if weight is None else weight[kept.long()].sum()))
        self.is_by_sample &= weight is None and ignored == -100 and len(kept) == target.numel() == self._samples
        if turn >= len(self._divisors):
            return func(**bound.arguments)
        return func(**bound.arguments | {"reduction": "sum"}) / self._divisors[turn]


def divisors_for(counts: Sequence[Sequence[float]], share: float) -> list[float]:
    """Work out divisors from every part's counts. Each part's loss is then weighted by its `share` of the samples."""
    return [share * sum(own[turn] for own in counts if turn < len(own)) for turn in range(max(map(len, counts)))]
