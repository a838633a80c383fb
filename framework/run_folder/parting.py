"""The first logged update at which two runs have different values."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from framework.run_folder.history import read_history
from framework.run_folder.public_settings import public_settings
from framework.utils.files import RunFolder

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}
_ROUNDING = 1e-4  # Relative. Adding the same numbers in another order stays below it, until training amplifies it.


class Logged(NamedTuple):
    """One value that both runs logged, about the same updates."""

    update: int
    split: str
    name: str
    first: Any
    second: Any

    @property
    def differs(self) -> bool:
        return bool(self.first != self.second)

    @property
    def differs_beyond_rounding(self) -> bool:
        if isinstance(self.first, float) and isinstance(self.second, float):
            return not math.isclose(self.first, self.second, rel_tol=_ROUNDING)
        return self.differs


def shared_values(first: RunFolder, second: RunFolder) -> list[Logged]:
    """Return what both runs logged, by update. Training rows hold means, so they must span the same updates."""
    ours, theirs = _rows_by_place(first), _rows_by_place(second)
    shared = []
    for place in sorted(ours.keys() & theirs.keys(), key=lambda place: (place[0], _SPLIT_ORDER.get(place[1], 3))):
        (own, own_span), (other, other_span) = ours[place], theirs[place]
        for name in own:
            is_of_one_update = name.partition("/")[0] in ("lr", "grad_norm")
            if name in other and name not in ("update", "split") and (own_span == other_span or is_of_one_update):
                shared.append(Logged(*place, name, own[name], other[name]))
    return shared


def _rows_by_place(folder: RunFolder) -> dict[tuple[int, str], tuple[Mapping[str, Any], object]]:
    """Return each row, with what tells its span, by update and split.

    Neither mark does so alone: a run may change its interval when it continues, and the row that ended a run
    before it was extended began no new span.
    """
    interval, previous = public_settings(folder).get("training.log_interval") or 1, 0
    rows: dict[tuple[int, str], tuple[Mapping[str, Any], object]] = {}
    for row in read_history(folder.metrics):
        update, span = row["update"], None
        if row["split"] == "train":
            span, previous = (previous, (update - 1) // interval * interval), update
        rows[update, row["split"]] = row, span
    return rows
