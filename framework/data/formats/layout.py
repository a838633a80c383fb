"""What the readers of files yield, and what they learn of a file on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framework.data.checks.problems import Origin

Records = Iterator[tuple[int, dict[str, Any]]]  # Each with its line or number.


class Stored(NamedTuple):
    """A file's place in a shard. In Parquet, `offset` is its row and `size` its column."""

    shard: int
    offset: int
    size: int
    checksum: int


File = str | bytes | Stored  # A path below the source's folder, a file's content, or its place.


@dataclass
class Layout:
    """What a reader has learnt of its file by the time it has yielded every row."""

    origin: Origin
    label_role: str | None = None
    classes: list[str] | None = None  # Where the file itself numbers them.
    columns: dict[str, list[str]] = field(default_factory=dict)  # By role.
    unread: list[str] = field(default_factory=list)
    split_columns: list[str] = field(default_factory=list)  # These columns of `unread` seem to name each row's split.
    splits: list[str] = field(default_factory=list)  # All that a Hugging Face dataset has.
    separator: str | None = None  # Only CSV has one.
    units: list[str] = field(default_factory=list)  # Only targets that are numbers have units.
    shards: list[list[Any]] = field(default_factory=list)  # Each one's rows, bytes and checksum.
    unread_texts: list[str] = field(default_factory=list)  # These columns of `unread` hold sentences.
