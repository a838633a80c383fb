"""JSONL, JSON, CSV, TSV and Parquet files as (line, record) pairs."""

import csv
import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from framework.data.tables.problems import Kind, Origin, Problems
from framework.data.tables.rows import Layout

Records = Iterator[tuple[int, dict[str, Any]]]
HeaderScore = Callable[[list[str]], int]  # How many of these cells name a column that is wanted.

UNREADABLE = Kind("Unreadable files", "Check the path, and save text as UTF-8 (in a spreadsheet: 'CSV UTF-8').")
MALFORMED = Kind("Malformed rows", "In CSV and TSV, quote a cell that holds the separator, and double its own quotes.")
NOT_JSON = Kind("Malformed JSON", "A .jsonl file holds one object a line, and a .json file one list of objects.")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Lines. A title or notes may stand above the header.


def read_records(path: Path, score: HeaderScore, layout: Layout, problems: Problems) -> Records:
    """A file that cannot be read to its end is a problem too, not an exception."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if kind == ".parquet":
            yield from _parquet(path, layout)
        elif kind in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json"):
            with open_text(path) as file:
                if kind == ".json":
                    yield from _json(file, layout, problems)
                elif "json" in kind:
                    yield from _json_lines(file, layout.origin, problems)
                else:
                    yield from _separated(file, score, layout.origin, problems)
        else:
            problems.add(UNREADABLE, str(path), "its name must end in .jsonl, .json, .csv, .tsv or .parquet")
    except READ_ERRORS as error:
        problems.add(UNREADABLE, str(path), reason_of(error))


READ_ERRORS = (OSError, UnicodeDecodeError, EOFError, zlib.error, pa.ArrowException)


def reason_of(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8, near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
    return getattr(error, "strerror", None) or str(error)


def open_text(path: Path) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: TextIO = opener(path, "rt", encoding="utf-8-sig")
    return file


def _separated(file: TextIO, score: HeaderScore, origin: Origin, problems: Problems) -> Records:
    top = list(islice(file, _HEADER_WITHIN))
    candidates = [
        (score(cells), len(cells) > 1, -line, len(cells), separator, cells)
        for line, text in enumerate(top, 1)
        for separator in _SEPARATORS
        if any(cells := _cells(text, separator))
    ]
    if not candidates:
        return
    _, _, line, _, separator, header = max(candidates)
    above = -line
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    for name in {name for name in names if names.count(name) > 1 and score([name])}:
        problems.add(MALFORMED, origin.at(above), f"the header has '{name}' twice")
    needed = max(number for number, name in enumerate(header, 1) if name)
    reader = csv.reader(chain(top[above:], file), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problems.add(MALFORMED, origin.at(line), f"{error}; is a quote left open?")
            continue
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < needed or any(cells[len(names) :]):
            problems.add(MALFORMED, origin.at(line), f"it has {len(cells)} cells, and the header has {needed}")
        else:
            yield line, dict(zip(names, cells, strict=False))


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


# Numbers with a fraction stay text, so that an id or a label such as 1.10 stays as it was written.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None)


def _json_lines(lines: Iterable[str], origin: Origin, problems: Problems) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield from _objects([(number, _DECODER.decode(line))], origin, problems)
            except (ValueError, RecursionError) as error:
                problems.add(NOT_JSON, origin.at(number), f"it is not JSON: {getattr(error, 'msg', error)}")


def _json(file: TextIO, layout: Layout, problems: Problems) -> Records:
    """A list of objects, by itself or as the only list in an object; or JSON lines under the wrong name."""
    text = file.read()
    try:
        content = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            yield from _json_lines(text.split("\n"), layout.origin, problems)
        else:
            place = layout.origin.at(getattr(error, "lineno", None))
            problems.add(NOT_JSON, place, f"it is not JSON: {getattr(error, 'msg', error)}")
        return
    lists = [value for value in content.values() if isinstance(value, list)] if isinstance(content, dict) else [content]
    if len(lists) != 1 or not isinstance(lists[0], list):
        problems.add(NOT_JSON, layout.origin.name, "it must hold one list, with an object for each sample")
        return
    layout.origin = Origin(layout.origin.name, "record")
    yield from _objects(enumerate(lists[0], 1), layout.origin, problems)


def _objects(values: Iterable[tuple[int, Any]], origin: Origin, problems: Problems) -> Records:
    for number, value in values:
        if isinstance(value, dict):
            yield number, value
        else:
            problems.add(NOT_JSON, origin.at(number), f"it is not an object: {value!r:.60}")


def _parquet(path: Path, layout: Layout) -> Records:
    from pyarrow.parquet import ParquetFile

    layout.origin = Origin(layout.origin.name, "row")
    with path.open("rb") as file:
        batches = ParquetFile(file).iter_batches(batch_size=1024, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
