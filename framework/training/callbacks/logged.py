"""What callbacks give to `run.log` and `run.log_pictures`.

It waits on the rank that gave it, as a tensor if it is one, until the ranks next meet for the log. Every rank then
knows the totals, so any survivor of a failure can save them.
"""

import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL.Image import Image

from framework.distributed.backends.base import Backend
from framework.errors import RunFailed
from framework.evaluation.pictures import as_pictures
from framework.step.logged import as_sums, by_name, logged_means, one_number
from framework.step.loss_log import MAX_PENDING_UPDATES, LossTotals, to_floats
from framework.utils.sharded import is_sharded


class CallbackLog:
    """Every rank calls `settle`, `take_values` and `take_pictures` together."""

    def __init__(self, backend: Backend, has_callbacks: bool) -> None:
        self._backend, self._coordinator, self._has_callbacks = backend, backend.world.coordinator, has_callbacks
        self._values: list[tuple[int, dict[str, Any]]] = []  # Each call's update and values.
        self._pictures: dict[tuple[int, str], Image] = {}  # By update and name.
        self._closed: tuple[int | None, dict[str, float]] = None, {}
        self.window = LossTotals()  # Since the last training line.
        self.is_in_use = False  # Whether any rank is known to log values. All ranks learn it together.
        self.settles_each_update = False  # A rescue asks for this, since a rank that dies takes its values along.

    def add_values(self, update: int, values: Mapping[str, Any]) -> None:
        given = self._given(values, "run.log()").items()
        numbers = {name: one_number(value, "callbacks", f"'{name}' in run.log()") for name, value in given}
        self._values.append((update, numbers))

    def add_pictures(self, update: int, pictures: Mapping[str, Any]) -> None:
        converted = as_pictures(self._given(pictures, "run.log_pictures()"), "callbacks", "run.log_pictures()")
        self._pictures |= {(update, name): picture for name, picture in converted.items()}

    def forget(self) -> None:
        self._values, self._pictures = [], {}

    @property
    def is_urgent(self) -> bool:
        """Whether this rank holds something that should not wait for the next line."""
        return bool(self._pictures) or len(self._values) >= (1 if self.settles_each_update else MAX_PENDING_UPDATES)

    def settle(self) -> None:
        """Add what was logged since the last call to the window, in which each update counts once."""
        for (_, name), value in sorted(self._means_over_ranks().items()):
            self.window.add(as_sums(name, value, 1), {})

    def close_window(self, update: int) -> dict[str, float]:
        """The values of the line at this update. A rescue may ask for them a second time."""
        if self._closed[0] != update:
            self._closed, self.window = (update, logged_means(self.window.sums)), LossTotals()
        return self._closed[1]

    def take_values(self) -> dict[str, float]:
        """What was logged since the last `settle`, for a line of its own."""
        return {name: value for (_, name), value in sorted(self._means_over_ranks().items())}

    def take_pictures(self) -> dict[int, dict[str, Image]]:
        """Return the pictures by update; only rank 0 gets all. If several ranks give one name, the lowest counts."""
        if not self._has_callbacks:
            return {}
        own, self._pictures = self._pictures, {}
        givers: dict[tuple[int, str], int] = {}
        for rank, theirs in enumerate(self._coordinator.gather("callbacks' pictures", list(own))):
            for update, name in theirs:
                givers.setdefault((update, name), rank)
        if any(givers.values()):
            rank = self._coordinator.rank
            for sent in self._backend.gather({key: item for key, item in own.items() if rank and givers[key] == rank}):
                own |= sent
        by_update: dict[int, dict[str, Image]] = {}
        for update, name in sorted(own):
            by_update.setdefault(update, {})[name] = own[update, name]
        return by_update

    def _given(self, values: Any, place: str) -> Mapping[str, Any]:
        """A rank that joined a sharded tensor alone would meet the others in the wrong collective."""
        given = by_name(values, "callbacks", place)
        if names := [name for name, value in given.items() if is_sharded(value)]:
            self._coordinator.barrier(f"{names[0]} in {place} is a sharded tensor, which every rank must log")
        return given

    def _means_over_ranks(self) -> dict[tuple[int, str], float]:
        """Return exact means by update and name, so a value that all ranks share has the same bits on any number."""
        if not self._has_callbacks:
            return {}
        to_floats(values for _, values in self._values)
        everyone = [self._values]
        if not self._coordinator.failure:
            # Once a rank has failed, this one's values stand in, so that its state becomes whole and can be rescued.
            with suppress(RunFailed):
                everyone = self._coordinator.gather("callbacks' values", self._values)
        self._values = []
        numbers: dict[tuple[int, str], list[float]] = {}
        for update, values in (call for calls in everyone for call in calls):
            for name, value in values.items():
                numbers.setdefault((update, name), []).append(value)
        self.is_in_use |= bool(numbers)
        return {key: own[0] if len(own) == 1 else statistics.mean(own) for key, own in numbers.items()}
