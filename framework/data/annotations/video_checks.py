"""The checks of a table's videos: that each can be read, and that none is in two splits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.checks.copies import content_keys
from framework.data.checks.images import in_threads
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Problems
from framework.data.processors.audio_io import Part
from framework.data.processors.video_files import SUFFIXES
from framework.data.processors.video_io import check_clip

BAD_VIDEO = Kind("Missing or unreadable videos", "Replace or remove them. Paths in a table start from dataset.videos.")
IN_TWO_SPLITS = Kind(
    "Videos that are in two splits",
    "Keep each video, with its copies and all its parts, in one split, or set dataset.check_overlap=false.",
)


def check_videos(table: PreparedTable, folder: Path, needs_sound: bool, problems: Problems) -> dict[str, str]:
    """Return the files that were found under another name. If a file holds its last part, it holds them all."""
    find, last = FileFinder(folder, SUFFIXES), dict[str | int, tuple[float, int]]()
    for row in range(len(table)):
        start, duration = table.cell("part", row) or (0, None)
        file, own = table.cell("video", row) or row, (start + (duration or 0), row)
        last[file] = max(own, last.get(file, own))
    rows = sorted(row for _, row in last.values())

    def problem(number: int) -> str | None:
        name, part = table.cell("video", rows[number]), table.cell("part", rows[number])
        try:
            check_clip(Part(find(name) if name else table.cell("video_bytes", rows[number]), *part or ()), needs_sound)
        except ValueError as error:
            return f"{folder / name!s:.200}: {error}" if name and table.layout.origin.unit != "path" else str(error)
        return None

    for row, reason in zip(rows, in_threads(len(rows), problem), strict=True):
        if reason:
            problems.add(BAD_VIDEO, table.place_of(row), reason)
    return find.renamed


def check_splits_apart(splits: Mapping[str, tuple[Split, Path]], cache: Path, problems: Problems) -> None:
    """`splits` has each split's rows, and the folder from which their paths start."""
    first: dict[Any, tuple[str, str]] = {}  # By content, the split and the place in which it was first seen.
    for split, (rows, folder) in splits.items():
        names = sorted(rows.column("video").unique().drop_null().to_pylist())
        keys = dict(zip(names, content_keys(folder, names, cache, False), strict=True))
        for row in rows.rows.tolist():
            name, place = rows.table.cell("video", row), rows.table.place_of(row)
            if problems.has_place(place):  # Missing and empty files are all alike.
                continue
            content = keys[name] if name else rows.table.cell("image_id", row)
            if (other := first.setdefault(content, (split, place)))[0] != split:
                problems.add(
                    IN_TWO_SPLITS, place, f"it is in {split}, and the same video is in {other[0]}, at {other[1]}"
                )
