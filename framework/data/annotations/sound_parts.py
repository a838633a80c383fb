"""Rows that name a part of a sound or a video, as the manifests of NeMo and the annotations of DCASE do."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from framework.data.checks.problems import Kind
from framework.data.formats.cells import folded
from framework.data.formats.numbers import is_missing

PART_ROLES = ("start", "end", "duration")
UNREAD_PARTS = Kind(
    "Rows that seem to name parts of one recording",
    "Name their columns of seconds in dataset.columns.start, and .end or .duration, or set dataset.columns.start=null.",
)
_STARTS = re.compile(r"(segment_|time_)?(start|begin|onset)(_?\w+)?")
_SEGMENTS = (("start", "end", "end"), ("start", "duration", "duration"), ("start_time", "end", "end_time"))
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


def known_part(names: Collection[str]) -> dict[str, str]:
    """Role -> column, among folded names. A duration alone only describes its file."""
    if "offset" not in names:
        return {}
    if "onset" in names:  # Here an offset is where the sound ends.
        return {"start": "onset", "end": "offset"}
    return {"start": "offset"} | next(({name: name} for name in ("duration", "end") if name in names), {})


def known_segment(names: Collection[str]) -> dict[str, str]:
    """Work as `known_part` does, with the further names that tables of videos have."""
    for start, role, other in _SEGMENTS:
        if start in names and other in names:
            return {"start": start, role: other}
    return known_part(names)


def unread_start(some: Sequence[Mapping[str, Any]], sound: str, unread: Sequence[str]) -> str | None:
    """Find an unread column that says where in a shared file each row's sound starts."""
    rows = [record for record in some if isinstance(record.get(sound), str)]
    files = len({record[sound] for record in rows})
    starts = (name for name in unread if _STARTS.fullmatch(folded(name)))
    return next((name for name in starts if len({(row[sound], str(row.get(name))) for row in rows}) > files), None)


def part_of(cells: Mapping[str, Any]) -> list[float | None] | None:
    """The start and the duration in seconds, from cells by role. None stands for the whole file, or all its rest."""
    start, end, duration = (_seconds(cells.get(role), role) for role in PART_ROLES)
    has_both_columns = "start" in cells and ("end" in cells or "duration" in cells)
    if "video" in cells and has_both_columns and (start is None) != (end is None and duration is None):
        raise ValueError("it has only one of its segment's two times. Give both or, for the whole video, neither")
    if duration is None and end is not None:
        duration = end - (start or 0)
    if duration is not None and duration <= 0:
        raise ValueError(f"its part lasts {duration:g} seconds")
    return [start or 0.0, duration] if start or duration else None


def _seconds(cell: Any, role: str) -> float | None:
    if is_missing(cell) and not str(cell).strip().startswith("#"):  # A spreadsheet's error hides a time that is lost.
        return None
    if clock := _CLOCK.fullmatch(str(cell).strip()):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    try:
        seconds = float(str(cell).replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"its {role} is {cell!r:.40}, and must be a number of seconds, or a time such as 0:01:05.5")
    return seconds
