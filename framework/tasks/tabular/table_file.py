"""A table's file, which is gone through twice: to learn how it is written, and to read its rows."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from framework.data.checks.problems import Origin, Problems
from framework.data.formats.cells import folded
from framework.data.formats.delimited import find_header
from framework.data.formats.layout import Layout
from framework.data.formats.lines import LongLine
from framework.data.formats.parquet import parquet_batches
from framework.data.formats.records import (
    READ_ERRORS,
    FileOptions,
    is_parquet,
    kind_of,
    open_text,
    read_records,
    reporting_errors,
    why_no_table,
)
from framework.tasks.tabular.blocks import Block, blocks_of_batches, blocks_of_records
from framework.tasks.tabular.plain_csv import plain_blocks


class TableFile:
    """Text is parsed once, and kept by column. Parquet is read again, since its images may not fit in memory."""

    def __init__(self, path: Path, known: Collection[str], options: FileOptions) -> None:
        """`known` names tell the header from a title above it."""
        self.path, self._known, self._options = path, set(map(folded, known)), options
        self.layout = Layout(Origin(str(path)))
        self._kept: list[Block] | None = None

    def blocks(self, problems: Problems) -> Iterator[Block]:
        """A malformed row is reported only the first time."""
        if self._kept is None:
            self._kept = self._plain_blocks()
        if self._kept is not None:
            yield from self._kept
        elif is_parquet(self.path) and not why_no_table(self.path):
            self.layout.origin = Origin(str(self.path), "row")
            with reporting_errors(self.path, self.layout, problems):
                yield from blocks_of_batches(parquet_batches(self.path, self._options.metadata))
        else:
            quotes, sheet, _ = self._options
            kept = []
            for block in blocks_of_records(read_records(self.path, self._score, quotes, self.layout, problems, sheet)):
                kept.append(block)
                yield block
            self._kept = kept

    def _plain_blocks(self) -> list[Block] | None:
        if self.path.is_dir() or kind_of(self.path) not in (".csv", ".tsv", ".txt"):
            return None
        with suppress(LongLine, *READ_ERRORS), open_text(self.path) as file:  # Reading it by rows names the fault.
            if header := find_header(file, self._score):
                self.layout.separator = header.separator
                file.seek(0)
                for _ in range(header.line):
                    file.readline()
                return plain_blocks(file, header, self._options.quotes)
        return None

    def _score(self, header: list[str]) -> int:
        """Never 0, since every column counts."""
        return 1 + len(self._known.intersection(map(folded, header)))
