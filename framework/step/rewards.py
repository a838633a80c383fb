"""Calling the config's `rewards`, and naming the reward and the row where one fails."""

import copy
import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch

from framework.contracts import Sample, implements
from framework.data.checks.problems import Kind, Problems
from framework.errors import LockstepError
from framework.utils.activity import doing
from framework.utils.console import FILE_ONLY, log
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all
from framework.utils.time_limit import TimedOut, TimeLimit


@dataclass(frozen=True)
class Rewards:
    """A call gets the texts of one prompt. So a failure has one row, and no value depends on the micro-batches."""

    named: Mapping[str, Any]
    weights: Mapping[str, float]
    seconds: float
    device: torch.device
    abort: Callable[[Exception], None]  # It ends the job from another thread, where a reward cannot be interrupted.

    def score(self, texts: Sequence[str], row: Sample, place: str, seed: int) -> list[dict[str, float]]:
        """Return each text's rewards by name, without their weights."""
        scores: list[dict[str, float]] = [{} for _ in texts]
        for name, reward in self.named.items():
            call = partial(reward, list(texts), [copy.deepcopy(row)] * len(texts))
            with restoring_randomness(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                seed_all(key(seed, "reward", name, str(row.get("prompt_messages"))))
                with TimeLimit(self.seconds) as limit:
                    given = self._call(limit, name, place, call)
            for own, value in zip(scores, _numbers(given, texts, name, place), strict=True):
                own[name] = value
        return scores

    def total(self, scores: Mapping[str, float]) -> float:
        return math.fsum(self.weights[name] * value for name, value in scores.items())

    def check(self, rows: Iterable[tuple[str, Sample]]) -> None:
        """Raise for the rows that a reward's `check` refuses."""
        checks = {name: reward.check for name, reward in self.named.items() if implements(reward, "check")}
        problems = Problems("the rows")

        def check_row(name: str, place: str, row: Sample) -> None:
            try:
                checks[name](row)
            except ValueError as error:
                kind = Kind(f"Rows that rewards.{name} cannot score", "Correct them, or the reward's settings.")
                problems.add(kind, place, str(error))

        with TimeLimit(self.seconds) as limit:
            for place, row in rows if checks else ():
                for name in checks:
                    self._call(limit, name, place, partial(check_row, name, place, row))
        problems.raise_if_any(None)

    def _call(self, limit: TimeLimit, name: str, place: str, call: Callable[[], Any]) -> Any:
        late = LockstepError(
            f"rewards.{name} gave no answer within {self.seconds:g} s for {place}.\n"
            "Look for an endless loop, a wait, or a pattern that backtracks. If it is only slow, raise "
            "distributed.reward_timeout."
        )
        try:
            with doing(f"waiting for rewards.{name} on {place}"):
                return limit.call(call, partial(self.abort, late))
        except TimedOut:
            raise late from None
        except (Exception, SystemExit) as error:
            log.error(traceback.format_exc(), extra=FILE_ONLY)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error!s:.300} (at {frame.filename}:{frame.lineno})"
            raise LockstepError(f"rewards.{name} failed for {place}: {cause}") from error


def _numbers(given: Any, texts: Sequence[str], name: str, place: str) -> list[float]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple) or len(values) != len(texts):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise LockstepError(
            f"rewards.{name} gave {found} for {place}, and got {len(texts)} of its texts. Return a list with a "
            "number for each text."
        )
    numbers = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for text, value in zip(texts, numbers, strict=True):
        if not isinstance(value, Real) or not math.isfinite(value):
            raise LockstepError(
                f"rewards.{name} gave {value!r:.60} for {place}, on the text {text!r:.200}.\n"
                "Return a finite number for every text, such as 0 where the reward does not apply."
            )
    return list(map(float, numbers))
