"""JSONL, JSON, CSV, TSV and Parquet files as (line, record) pairs."""

import bz2
import glob
import gzip
import json
import lzma
import zlib
from itertools import chain
from pathlib import Path
from typing import IO, Any, TextIO

import pyarrow as pa

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.tables.delimited import HeaderScore, delimited_records
from framework.data.tables.json_records import json_lines, json_records
from framework.data.tables.lines import LongLine, bounded_lines
from framework.data.tables.rows import Layout, Records

UNREADABLE = Kind("Unreadable files", "Name one whole file of JSONL, JSON, CSV, TSV or Parquet.")
NOT_UTF8 = Kind("Files in another encoding", "Save text as UTF-8 (in a spreadsheet: 'CSV UTF-8').")
TOO_LONG = Kind("Rows that are too long", "Split a long text into several rows, and keep images in files.")
READ_ERRORS = (OSError, UnicodeDecodeError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_CONVERSIONS = {
    (".xlsx", ".xls", ".ods", ".numbers"): "it is a spreadsheet. Save its sheet as 'CSV UTF-8'",
    (".zip", ".tar", ".tgz", ".7z", ".rar"): "it is an archive. Unpack it",
}


def read_records(path: Path, score: HeaderScore, quotes: bool | None, layout: Layout, problems: Problems) -> Records:
    """A file that cannot be read to its end is a problem too, not an exception."""
    kind = kind_of(path)
    try:
        if reason := _why_no_table(path, kind):
            problems.add(UNREADABLE, str(path), reason)
        elif kind == ".parquet":
            yield from _parquet(path, layout)
        else:
            with open_text(path) as file:
                yield from text_records(file, kind, score, quotes, layout, problems)
    except LongLine as error:
        problems.add(TOO_LONG, layout.origin.at(error.number), str(error))
    except READ_ERRORS as error:
        problems.add(NOT_UTF8 if isinstance(error, UnicodeDecodeError) else UNREADABLE, str(path), reason_of(error))


def text_records(
    file: TextIO, kind: str, score: HeaderScore, quotes: bool | None, layout: Layout, problems: Problems
) -> Records:
    if "json" not in kind:
        return delimited_records(file, score, quotes, layout, problems)
    if _holds_lines(file, kind):
        return json_lines(bounded_lines(file), layout.origin, problems)
    return json_records(file.read(), layout, problems)


def kind_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def reason_of(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8, near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
    return getattr(error, "strerror", None) or str(error)


def open_text(path: Path) -> TextIO:
    file: TextIO = _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")
    return file


def _why_no_table(path: Path, kind: str) -> str | None:
    if path.is_dir():
        return "it is a folder. Name a file in it or, for a folder of images for each class, use dataset=image_folder"
    if not path.exists():
        if glob.escape(str(path)) != str(path):
            return "it is a pattern, and this dataset reads one file. dataset=shards reads several"
        packed = path.with_name(f"{path.name}.zip")
        return "there is no such file" + f", but there is {packed.name}. Unpack it" * packed.exists()
    if kind in (*_TEXT_SUFFIXES, ".parquet"):
        return None
    remedies = (remedy for kinds, remedy in _CONVERSIONS.items() if kind in kinds)
    return next(remedies, "its name must end in .jsonl, .json, .csv, .tsv or .parquet")


def _holds_lines(file: TextIO, kind: str) -> bool:
    """People give each of the two forms the other's name. A list under .jsonl shows by its start."""
    start = file.read(64).lstrip()
    file.seek(0)
    return kind != ".json" and not (start.startswith("[") and start[1:].lstrip().startswith("{"))


def _parquet(path: Path, layout: Layout) -> Records:
    from pyarrow.parquet import ParquetFile

    layout.origin = Origin(layout.origin.name, "row")
    with path.open("rb") as file:
        batches = ParquetFile(file).iter_batches(batch_size=1024, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)


def with_class_names(records: Records, file: Path | IO[bytes]) -> Records:
    """Hugging Face's Parquet numbers the classes, each file in its own order, and -1 stands for none."""
    from pyarrow.parquet import read_schema

    try:
        features = json.loads(read_schema(file).metadata[b"huggingface"])["info"]["features"]
        classes = {name: dict(enumerate(own["names"])) for name, own in features.items() if "names" in own}
    except (*READ_ERRORS, ValueError, LookupError, TypeError, AttributeError):
        return records
    return (
        (
            place,
            record
            | {name: names.get(record[name]) for name, names in classes.items() if type(record.get(name)) is int},
        )
        for place, record in records
    )
