"""JSONL, JSON, CSV, TSV, Parquet and spreadsheet files as (line, record) pairs."""

import bz2
import glob
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats import spreadsheets
from framework.data.formats.delimited import HeaderScore, delimited_records
from framework.data.formats.json_records import json_lines, json_records
from framework.data.formats.layout import Layout, Records
from framework.data.formats.lines import LongLine, bounded_lines
from framework.data.formats.parquet import Metadata, parquet_batches, parts_of, why_not_one_table
from framework.data.formats.parquet import with_class_names as with_class_names
from framework.errors import abridge

UNREADABLE = Kind("Unreadable files", "Name one whole file of JSONL, JSON, CSV, TSV, Parquet or Excel.")
NOT_UTF8 = Kind("Files in another encoding", "Save text as UTF-8 (in a spreadsheet: 'CSV UTF-8').")
TOO_LONG = Kind("Rows that are too long", "Split a long text into several rows, and keep images in files.")
READ_ERRORS = (OSError, UnicodeDecodeError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_CONVERSIONS = {
    (".numbers",): "it is a spreadsheet. Save its sheet as 'CSV UTF-8'",
    (".zip", ".tar", ".tgz", ".7z", ".rar"): "it is an archive. Unpack it",
}
_RECORDS_AT_ONCE = 1024


class FileOptions(NamedTuple):
    quotes: bool | None = None
    sheet: str | None = None
    metadata: Metadata = "all"


def read_records(
    path: Path,
    score: HeaderScore,
    quotes: bool | None,
    layout: Layout,
    problems: Problems,
    sheet: str | None = None,
    metadata: Metadata = "none",
) -> Records:
    """A file that cannot be read to its end is a problem too, not an exception."""
    with reporting_errors(path, layout, problems):
        if reason := why_no_table(path):
            problems.add(UNREADABLE, str(path), reason)
        elif is_parquet(path):
            layout.origin = Origin(layout.origin.name, "row")
            yield from enumerate(_parquet_rows(path, metadata), 1)
        elif kind_of(path) in spreadsheets.SUFFIXES:
            yield from spreadsheets.sheet_records(path, sheet, score, layout, problems)
        else:
            with open_text(path) as file:
                yield from text_records(file, kind_of(path), score, quotes, layout, problems)


@contextmanager
def reporting_errors(path: Path, layout: Layout, problems: Problems) -> Iterator[None]:
    try:
        yield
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
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if len(members := _members(archive)) == 1:
                return Path(members[0].filename).suffix.lower()
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def reason_of(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8, near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
    return getattr(error, "strerror", None) or str(error)


def open_text(path: Path) -> TextIO:
    file: TextIO = _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")
    return file


def _open_zipped(path: Path, mode: str, encoding: str) -> TextIO:
    with zipfile.ZipFile(path) as archive:  # Its file stays open while a member is.
        if len(members := _members(archive)) != 1:
            raise OSError(f"it must hold one file, and holds {abridge(own.filename for own in members) or 'none'}")
        try:
            return io.TextIOWrapper(archive.open(members[0]), encoding)
        except RuntimeError as error:  # It has a password, or a rare compression.
            raise OSError(f"{error}. Unpack it") from None


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = (own for own in archive.infolist() if not own.is_dir() and not own.filename.startswith("__MACOSX/"))
    return [own for own in files if not Path(own.filename).name.startswith(".")]


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zipped}


def is_parquet(path: Path) -> bool:
    return path.is_dir() or kind_of(path) == ".parquet"


def why_no_table(path: Path) -> str | None:
    if path.is_dir() and parts_of(path):
        return why_not_one_table(path)
    if path.is_dir():
        return "it is a folder. Name a file in it or, for a folder of images for each class, use dataset=image_folder"
    if not path.exists():
        if glob.escape(str(path)) != str(path):
            return "it is a pattern, and this dataset reads one file. dataset=shards reads several"
        packed = path.with_name(f"{path.name}.zip")
        return "there is no such file" + (f", but there is {packed.name}. Unpack it" if packed.exists() else "")
    if kind_of(path) in _TEXT_SUFFIXES or path.suffix.lower() in (*spreadsheets.SUFFIXES, ".parquet"):
        return None
    remedies = (remedy for kinds, remedy in _CONVERSIONS.items() if {kind_of(path), path.suffix.lower()} & {*kinds})
    return next(remedies, "its name must end in .jsonl, .json, .csv, .tsv, .parquet or .xlsx")


def _parquet_rows(path: Path, metadata: Metadata) -> Iterator[dict[str, Any]]:
    for batch in parquet_batches(path, metadata):
        for start in range(0, len(batch), _RECORDS_AT_ONCE):
            yield from batch.slice(start, _RECORDS_AT_ONCE).to_pylist()


def _holds_lines(file: TextIO, kind: str) -> bool:
    """People give each of the two forms the other's name. A list under .jsonl shows by its start."""
    start = file.read(64).lstrip()
    file.seek(0)
    return kind != ".json" and not (start.startswith("[") and start[1:].lstrip().startswith("{"))
