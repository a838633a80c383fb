"""Questions from SQuAD's JSON and from rows, as one kind of record."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import open_text, read_records
from framework.tasks.question_answering.answers import Given, located

NOT_SQUAD = Kind(
    "Parts that are not in SQuAD's layout",
    "An article has a list `paragraphs`, and each of those has a `context` and a list `qas` of questions.",
)
_LISTS = {"paragraphs": "paragraph", "qas": "question"}


def question_records(path: Path, columns: Collection[str], layout: Layout, problems: Problems) -> Records:
    """Yield each question's cells by their folded names. In SQuAD's JSON, its place is its number in the file."""
    wanted, numbers = set(map(folded, columns)), count(1)
    for place, record in read_records(path, lambda own: len(wanted & set(map(folded, own))), None, layout, problems):
        cells = _folded(record)
        if layout.origin.unit in ("record", "question") and cells.keys() & _LISTS:
            layout.origin = Origin(layout.origin.name, "question")
            questions = _questions(cells, f"{layout.origin.name}, article {place}", problems)
            yield from ((next(numbers), own) for own in questions)
        else:
            yield from ((place, own) for own in _questions(cells, layout.origin.at(place), problems))


def _questions(cells: dict[str, Any], place: str, problems: Problems) -> Iterator[dict[str, Any]]:
    if (name := next((name for name in _LISTS if name in cells), None)) is None:
        yield cells
    elif not isinstance(cells[name], list) or not all(isinstance(own, dict) for own in cells[name]):
        problems.add(NOT_SQUAD, place, f"its '{name}' is no list of objects: {cells[name]!r:.60}")
    else:
        shared = {key: cell for key, cell in cells.items() if key not in (name, "id")}
        for number, inner in enumerate(cells[name], 1):
            yield from _questions(shared | _folded(inner), f"{place}, {_LISTS[name]} {number}", problems)


def _folded(record: dict[str, Any]) -> dict[str, Any]:
    return {folded(str(name)): cell for name, cell in record.items()}


class DelimitedPassages:
    """Reading CSV drops the spaces before an unquoted cell and the CR of a line break, which offsets may count."""

    def __init__(self, path: Path, separator: str) -> None:
        self._path, self._separator = path, re.escape(separator)

    def as_counted(self, context: str, given: list[Given]) -> str:
        """Return the passage in the form to which the offsets of these answers refer."""
        for form in self._forms(context):
            with suppress(ValueError):
                located(given, form)
                return form
        return context

    def _forms(self, context: str) -> Iterator[str]:
        yield context
        yield context.replace("\n", "\r\n")
        if start := re.match(self._start, context):
            yield self._spaces.get(start[0], "") + context

    @property
    def _start(self) -> str:
        return rf"[^\n{self._separator}]{{1,40}}"

    @cached_property
    def _spaces(self) -> dict[str, str]:
        """By a cell's first characters, the spaces before it."""
        pattern = re.compile(rf"(?:^|{self._separator})( +)({self._start})")
        with open_text(self._path) as file:
            return {start: spaces for line in file for spaces, start in pattern.findall(line)}
