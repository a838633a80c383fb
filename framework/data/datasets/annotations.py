"""A user's own files of annotations."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from framework.data.builder import SPLITS
from framework.data.tables.builder import TableBuilder
from framework.data.tables.columns import Columns, Role
from framework.data.tables.problems import Problems
from framework.data.tables.records import read_records
from framework.data.tables.rows import Layout, Row, Source


@dataclass(kw_only=True, eq=False)
class Annotations(TableBuilder):
    """JSONL, JSON, CSV, TSV or Parquet, with a row for each sample. Every path here may be relative to `root`.

    The paths in a file start from `images` and `features`, or else from the file's own folder.
    """

    train: str
    val: str | None = None
    test: str | None = None
    root: str = "."
    images: str | None = None
    features: str | None = None
    columns: dict[Role, str | None] = field(default_factory=dict)
    label_separators: str = ",;|"

    def sources(self) -> dict[str, Source]:
        return {split: self._source(self._path(name)) for split in SPLITS if (name := getattr(self, split))}

    def _source(self, path: Path) -> Source:
        columns = Columns(self.columns, self.required_inputs, self.label_separators)

        def read(layout: Layout, problems: Problems) -> Iterator[Row]:
            return columns.rows(read_records(path, columns.score, layout, problems), layout, problems)

        images, features = (self._path(name) if name else path.parent for name in (self.images, self.features))
        options = {"columns": self.columns, "label_separators": self.label_separators}
        return Source(str(path), read, [path], images, features, options)

    def _path(self, name: str) -> Path:
        return Path(self.root).expanduser() / Path(name).expanduser()
