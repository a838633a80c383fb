"""A shard's samples as records. An image or a sound is left where it is, and the record says where."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.delimited import HeaderScore
from framework.data.formats.layout import Layout, Records, Stored
from framework.data.formats.records import text_records

BAD_SHARD = Kind("Shards that are cut short or damaged", "Copy or write them again, or leave them out.")


def parquet_records(file: IO[bytes], shard: int) -> Records:
    from pyarrow.parquet import ParquetFile

    def rows() -> Iterator[dict[str, Any]]:
        for batch in ParquetFile(file).iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()

    for row, record in enumerate(rows()):
        for column, (name, cell) in enumerate(record.items()):
            if isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                record[name] = Stored(shard, row, column, zlib.crc32(content))
        yield row + 1, record


def line_records(file: IO[bytes], name: str, score: HeaderScore, problems: Problems) -> Records:
    kind = Path(name.lower().removesuffix(".gz")).suffix
    with open(file.fileno(), encoding="utf-8-sig", closefd=False) as text:
        yield from text_records(text, kind, score, None, Layout(Origin(name)), problems)
