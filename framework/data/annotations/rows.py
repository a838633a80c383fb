"""The row that every source of annotations is turned into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.checks.problems import Problems
from framework.data.formats.layout import File, Layout

LABEL_ROLES = ("label", "labels", "answers")  # One class, any number of classes, and the answers of several people.
NUMBERS = "numbers"  # The role of labels under a regression.


class AnnotatedRow(NamedTuple):
    place: int  # Its line or record.
    id: str | int
    image: File | None = None
    text: str | None = None
    labels: list[str] | None = None
    features: str | None = None
    split: str | None = None
    audio: File | None = None
    text_pair: str | None = None
    part: list[float | None] | None = None  # The start and duration of its sound or video, in seconds.
    cells: str | None = None  # As JSON, the further columns that a task declares.
    video: File | None = None
    image_pair: File | None = None


@dataclass(frozen=True)
class Source:
    """One file of annotations, or several that belong together."""

    name: str
    read: Callable[
        [Layout, Problems], Iterator[Any]
    ]  # It yields each `AnnotatedRow` or, with `in_batches`, Arrow batches.
    files: list[Path]  # A change to any of them makes the cache stale.
    images: Path
    features: Path
    options: dict[str, Any] = field(default_factory=dict)  # All else that the rows depend on.
    audio: Path | None = None
    in_batches: bool = False
    videos: Path | None = None
    depends_on_images: bool = False  # Whether the rows hold what was found in their images, such as a size.

    @property
    def folders(self) -> dict[str, Path]:
        """Give the folder from which the paths of each role start."""
        others = {"audio": self.audio or self.images, "video": self.videos or self.images}
        return {"image": self.images, "image_pair": self.images, "features": self.features, **others}
