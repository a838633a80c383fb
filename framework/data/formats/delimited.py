"""Records from CSV and TSV: finding the header and the separator, and what a quotation mark means."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.layout import Layout, Records
from framework.data.formats.lines import MAX_ROW, bounded_lines

HeaderScore = Callable[[list[str]], int]  # How many of these cells name a column that is wanted.

MALFORMED = Kind("Malformed rows", "In CSV and TSV, quote a cell that holds the separator, and double its own quotes.")
SAME_NAME = Kind("Columns of one name", "Rename or remove one.")
OPEN_QUOTES = Kind(
    "Quotation marks that can be read in two ways",
    "Set dataset.quotes=false if they are part of the text, or true if they enclose a cell of several lines.",
)
_SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # Lines. A title or notes may stand above the header.
_LONGEST_HEADER = 1_000_000


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]
    below: list[str]  # The next few lines.

    @property
    def names(self) -> list[str]:
        return [name or f"column {number}" for number, name in enumerate(self.cells, 1)]

    def lines(self, file: TextIO) -> Iterator[str]:
        file.seek(0)
        return islice(bounded_lines(file), self.line, None)

    def reader(self, lines: Iterator[str], quotes: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True, quoting=quoting)

    def split(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self.separator)


def delimited_records(
    file: TextIO, score: HeaderScore, quotes: bool | None, layout: Layout, problems: Problems
) -> Records:
    with _long_cells():
        if (header := find_header(file, score)) is None:
            return
        origin, layout.separator = layout.origin, header.separator
        names = header.names
        for name in {name for name in names if score([name]) and names.count(name) > 1}:
            problems.add(SAME_NAME, origin.at(header.line), f"the header has '{name}' twice")
        needed = max(number for number, name in enumerate(header.cells, 1) if name)
        for line, cells in _rows(file, header, quotes, origin, problems):
            if _repeats(header, cells):
                continue
            if len(cells) < needed or any(cells[len(names) :]):
                problems.add(MALFORMED, origin.at(line), f"it has {len(cells)} cells, and the header has {needed}")
            else:
                yield line, dict(zip(names, cells, strict=False))


def _rows(
    file: TextIO, header: Header, quotes: bool | None, origin: Origin, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    quoted = not _is_unquoted_tsv(file, header) if quotes is None else quotes
    taken: list[str] = []  # The lines of the row in hand.
    reader = header.reader((taken.append(text) or text for text in header.lines(file)), quoted)  # type: ignore[func-returns-value]
    while True:
        line = header.line + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = "is a quote left open? If quotation marks are part of the text, set dataset.quotes=false"
            problems.add(MALFORMED, origin.at(line), f"{error}; {remedy}")
            continue
        if len(taken) > 1 and quotes is None and _look_like_rows(taken, header):
            detail = f"a quote opens here and closes on line {line + len(taken) - 1}, and each line looks like a row"
            problems.add(OPEN_QUOTES, origin.at(line), detail)
        # In a file of one column, that is how an empty text differs from an empty row.
        if any(map(str.strip, cells)) or (len(header.cells) == 1 and taken[0].strip() == '""'):
            yield line, cells


def find_header(file: TextIO, score: HeaderScore) -> Header | None:
    top = list(islice(bounded_lines(file), HEADER_WITHIN))
    candidates = [
        (score(cells), len(cells) > 1, -line, len(cells), separator, cells)
        for line, text in enumerate(top, 1)
        for separator in _SEPARATORS
        if len(text) < _LONGEST_HEADER and any(cells := _cells(text.removeprefix("# "), separator))  # NumPy's mark.
    ]
    if not candidates:
        return None
    _, _, line, _, separator, cells = max(candidates)
    below = [text for text in top[-line:] if text.strip()]
    rows = [_cells(text, separator) for text in below]
    if rows and all(len(row) == len(cells) + 1 and row[0].isdigit() and row[-1] for row in rows):
        cells = ["", *cells]  # R's write.table numbers the rows, and gives that column no cell in the header.
    return Header(-line, separator, cells, below)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _repeats(header: Header, cells: list[str]) -> bool:
    """Files that were joined keep their headers."""
    same_end = len(cells) > 1 and cells[-1].strip() == header.cells[-1]
    return same_end and [cell.strip().lstrip("\ufeff").strip('"') for cell in cells] == header.cells


def _is_unquoted_tsv(file: TextIO, header: Header) -> bool:
    """Most TSV is written by joining cells with tabs. That shows where CSV's rules fail, and each line is a row."""
    if header.separator != "\t" or any(cell[:1] == '"' == cell[-1:] for cell in _first_row(header)):
        return False
    try:
        for _ in header.reader(header.lines(file), quotes=True):
            pass
    except csv.Error:
        return all(len(header.split(line)) == len(header.cells) for line in header.lines(file) if line.strip())
    return False


def _first_row(header: Header) -> list[str]:
    return header.split(header.below[0]) if header.below else []


def _look_like_rows(lines: list[str], header: Header) -> bool:
    """Commas are common in text, so there a column must also hold what it holds in the first rows."""
    rows = [header.split(line) for line in lines]
    if len(header.cells) < 2 or any(len(row) != len(header.cells) for row in rows):
        return False
    usual = [row for line in header.below if '"' not in line and len(row := header.split(line)) == len(header.cells)]
    return header.separator == "\t" or any(
        {row[column] for row in rows} <= {row[column] for row in usual} - {""} for column in range(len(header.cells))
    )


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_ROW)
    try:
        yield
    finally:
        csv.field_size_limit(before)
