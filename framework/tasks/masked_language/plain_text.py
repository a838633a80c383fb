"""The texts of a file of plain text, or of a table's column."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from framework.data.annotations.columns import BAD_CELL, FIRST_ROWS, MISSING_COLUMN, NO_LABELS, Columns
from framework.data.annotations.label_columns import LabelReader
from framework.data.checks.problems import Problems
from framework.data.formats import spreadsheets
from framework.data.formats.cells import as_text
from framework.data.formats.layout import Layout, Records
from framework.data.formats.lines import bounded_lines
from framework.data.formats.records import is_parquet, kind_of, open_text, read_records, reporting_errors
from framework.errors import abridge

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", *spreadsheets.SUFFIXES)
_FEWEST_GAPS = 20  # So many empty lines among the first thousand are no slip, and divide paragraphs.
# A file with no line breaks is cut at spaces, so that parts of it can be held out.
_PASSAGE = re.compile(r".{1,10000}(?:\s|\Z)|.{10000}", re.DOTALL)


def text_records(path: Path, column: str | None, layout: Layout, problems: Problems) -> Records:
    """Yield each `text` that is not empty, with its line. A table's row keeps its other cells."""
    if kind_of(path) in _TABLES or is_parquet(path):
        yield from _rows(path, column, layout, problems)
        return
    with reporting_errors(path, layout, problems):
        for line, text in _paragraphs(path):
            if "\0" in text:
                raise OSError("it is no text in UTF-8")
            yield from ((line, {"text": own.strip()}) for own in _PASSAGE.findall(text) if own.strip())


def _paragraphs(path: Path) -> Iterator[tuple[int, str]]:
    """Where empty lines divide a file, the lines between them are one text. Otherwise each line is one."""
    with open_text(path) as file:
        opening = groupby(islice(bounded_lines(file), FIRST_ROWS), str.isspace)
        stretches = [len(list(own)) for is_empty, own in opening if not is_empty]
        has_paragraphs = len(stretches) > max(4, _FEWEST_GAPS * sum(stretches) / FIRST_ROWS)
        file.seek(0)
        for is_empty, own in groupby(enumerate(bounded_lines(file), 1), lambda line: line[1].isspace()):
            if has_paragraphs and not is_empty:
                numbers, lines = zip(*own, strict=True)
                yield numbers[0], "".join(lines)
            elif not is_empty:
                yield from own


def _rows(path: Path, column: str | None, layout: Layout, problems: Problems) -> Records:
    """The columns are found as a classifier's are, so that its file serves here too. A pair becomes one text."""
    columns = Columns(NO_LABELS | ({"text": column} if column else {}), ["text"], LabelReader("", (), ()))
    header, names = None, list[str]()
    for place, record in read_records(path, columns.score, None, layout, problems):
        if record.keys() != header:
            header, found = record.keys(), columns.find(record)
            names = [found[role] for role in ("text", "text_pair") if role in found]
        if "text" not in found:
            problems.add(MISSING_COLUMN, layout.origin.at(place), f"no '{column or 'text'}', only {abridge(record)}")
            continue
        try:
            if text := "\n".join(as_text(record[name]) for name in names).strip():
                yield place, {name: cell for name, cell in record.items() if name not in names} | {"text": text}
        except ValueError as error:
            problems.add(BAD_CELL, layout.origin.at(place), str(error))
