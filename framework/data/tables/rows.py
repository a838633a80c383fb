"""The row that every source of annotations is turned into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.checks.problems import Origin, Problems

LABEL_ROLES = ("label", "labels", "answers")  # One class, any number of classes, and the answers of several people.
Records = Iterator[tuple[int, dict[str, Any]]]  # Each with its line or number.


class Row(NamedTuple):
    place: int  # Its line or record.
    id: str | int
    image: str | bytes | None = None  # A path below the source's folder, or a file's content.
    text: str | None = None
    labels: list[str] | None = None
    features: str | None = None
    split: str | None = None


@dataclass
class Layout:
    """What a reader has learnt of its file by the time it has yielded every row."""

    origin: Origin
    label_role: str | None = None
    classes: list[str] | None = None  # Where the file itself numbers them.
    columns: dict[str, list[str]] = field(default_factory=dict)  # By role.
    unread: list[str] = field(default_factory=list)
    split_columns: list[str] = field(default_factory=list)  # Those of `unread` that seem to name each row's split.
    splits: list[str] = field(default_factory=list)  # All that a Hugging Face dataset has.


@dataclass(frozen=True)
class Source:
    """One file of annotations, or several that belong together."""

    name: str
    read: Callable[[Layout, Problems], Iterator[Row]]
    files: list[Path]  # A change to any of them makes the cache stale.
    images: Path
    features: Path
    options: dict[str, Any] = field(default_factory=dict)  # All else that the rows depend on.
