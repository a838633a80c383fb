"""A user's own files of annotations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from framework.data.annotations.named_columns import NamedColumns
from framework.data.annotations.pairs import with_nlvr2_images
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLITS
from framework.data.checks.problems import Problems
from framework.data.formats.layout import Layout
from framework.data.formats.parquet import Metadata
from framework.data.formats.records import FileOptions, read_records
from framework.data.remote import copies


@dataclass(kw_only=True, eq=False)
class Annotations(NamedColumns):
    """Reads a JSONL, JSON, CSV, TSV, Parquet or Excel file that has a row for each sample.

    Args:
        train: The file of the training split.
        val: The file of the validation split.
        test: The file of the test split.
        root: The folder from which relative paths start.
        images: The folder from which the paths of images start. By default it is the file's own folder.
        features: The folder from which the paths of region features start.
        audio: The folder from which the paths of sounds start.
        videos: The folder from which the paths of videos start.
        quotes: Whether quotation marks enclose cells in a CSV file. Set it only if the file can be read both ways.
        sheet: The sheet to read, if a spreadsheet has several.
        parquet_metadata: What is taken from a Parquet file's metadata. `all` takes class names and pandas' index.
    """

    train: str | None
    val: str | None = None
    test: str | None = None
    root: str = "."
    images: str | None = None
    features: str | None = None
    audio: str | None = None
    videos: str | None = None
    quotes: bool | None = None
    sheet: str | None = None
    parquet_metadata: Metadata = "all"

    def prepare_data(self) -> None:
        self._fetch()
        super().prepare_data()

    def sources(self) -> dict[str, Source]:
        return {split: self._source(self._path(name)) for split in SPLITS if (name := getattr(self, split))}

    def _fetch(self) -> None:
        names = (getattr(self, split) or self.train for split in self.needed_splits)
        copies.fetch(self.data_dir, self.root, *filter(None, names))

    def _source(self, path: Path) -> Source:
        columns = self._columns()

        def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
            records = read_records(
                path, columns.score, self.quotes, layout, problems, self.sheet, self.parquet_metadata
            )
            records = with_nlvr2_images(records, images) if self.image_pairs else records
            return columns.rows(records, layout, problems)

        images, features, audio, videos = (
            self._path(own) if own else path.parent for own in (self.images, self.features, self.audio, self.videos)
        )
        options = self._options | self._file_options._asdict()
        return Source(str(path), read, [path], images, features, options, audio, videos=videos)

    @property
    def _file_options(self) -> FileOptions:
        return FileOptions(self.quotes, self.sheet, self.parquet_metadata)

    def _path(self, name: str) -> Path:
        return copies.local_path(self.data_dir, self.root, name)
