"""The row that every source of annotations is turned into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.checks.problems import Origin, Problems

LABEL_ROLES = ("label", "labels", "answers")  # One class, any number of classes, and the answers of several people.
NUMBERS = "numbers"  # The role of labels under a regression.
Records = Iterator[tuple[int, dict[str, Any]]]  # Each with its line or number.


class Stored(NamedTuple):
    """Where a file lies in a shard. In Parquet, `offset` is its row and `size` its column."""

    shard: int
    offset: int
    size: int
    checksum: int


File = str | bytes | Stored  # A path below the source's folder, a file's content, or its place.


class Row(NamedTuple):
    place: int  # Its line or record.
    id: str | int
    image: File | None = None
    text: str | None = None
    labels: list[str] | None = None
    features: str | None = None
    split: str | None = None
    audio: File | None = None
    text_pair: str | None = None
    audio_part: list[float | None] | None = None  # Its start and duration, in seconds.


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
    separator: str | None = None  # Of CSV.
    units: list[str] = field(default_factory=list)  # Of targets that are numbers.
    shards: list[list[Any]] = field(default_factory=list)  # Each one's rows, bytes and checksum.


@dataclass(frozen=True)
class Source:
    """One file of annotations, or several that belong together."""

    name: str
    read: Callable[[Layout, Problems], Iterator[Any]]  # It yields each `Row` or, with `in_batches`, Arrow batches.
    files: list[Path]  # A change to any of them makes the cache stale.
    images: Path
    features: Path
    options: dict[str, Any] = field(default_factory=dict)  # All else that the rows depend on.
    audio: Path | None = None
    in_batches: bool = False

    @property
    def folders(self) -> dict[str, Path]:
        """Where the paths of each role start."""
        return {"image": self.images, "features": self.features, "audio": self.audio or self.images}
