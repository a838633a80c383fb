"""A user's own files of annotations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from framework.data.builder import SPLITS
from framework.data.checks.problems import Problems
from framework.data.tables.named_columns import NamedColumns
from framework.data.tables.records import read_records
from framework.data.tables.rows import Layout, Row, Source
from framework.utils.files import refuse_urls


@dataclass(kw_only=True, eq=False)
class Annotations(NamedColumns):
    """JSONL, JSON, CSV, TSV or Parquet, with a row for each sample. Every path here may be relative to `root`.

    The paths in a file start from `images` and `features`, or else from the file's own folder.
    """

    train: str
    val: str | None = None
    test: str | None = None
    root: str = "."
    images: str | None = None
    features: str | None = None
    quotes: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_urls({name: getattr(self, name) for name in (*SPLITS, "root", "images", "features")})

    def sources(self) -> dict[str, Source]:
        return {split: self._source(self._path(name)) for split in SPLITS if (name := getattr(self, split))}

    def _source(self, path: Path) -> Source:
        columns = self._columns()

        def read(layout: Layout, problems: Problems) -> Iterator[Row]:
            return columns.rows(read_records(path, columns.score, self.quotes, layout, problems), layout, problems)

        images, features = (self._path(name) if name else path.parent for name in (self.images, self.features))
        return Source(str(path), read, [path], images, features, self._options | {"quotes": self.quotes})

    def _path(self, name: str) -> Path:
        return Path(self.root).expanduser() / Path(name).expanduser()
