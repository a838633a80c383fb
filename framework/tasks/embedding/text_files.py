"""The texts that `lockstep infer --file` embeds: the lines of a text file, or a column of a table."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from framework.contracts import Sample
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import BAD_ROW
from framework.data.formats.layout import Layout
from framework.data.formats.lines import bounded_lines
from framework.data.formats.records import kind_of, open_text, read_records, reporting_errors
from framework.errors import DataError, abridge
from framework.tasks.embedding.columns import DOCUMENTS, QUERIES, known_among, plain, prompt_for

_TEXTS = ("text", "sentence", *QUERIES, *DOCUMENTS, "sentence1", "text1")


def read_texts(path: Path, check: Callable[[Mapping[str, Any]], Sample]) -> Iterator[tuple[Any, Sample]]:
    """Yield each text with its id. All are checked before the first is yielded."""
    problems, layout = Problems("the rows"), Layout(Origin(str(path)))
    read = partial(_lines if kind_of(path) == ".txt" else _rows, path, layout, problems)
    for place, _, sample in read():
        try:
            check(sample)
        except DataError as error:
            problems.add(BAD_ROW, layout.origin.at(place), str(error))
    problems.raise_if_any(None)
    yield from ((identity, sample) for _, identity, sample in read())


def _lines(path: Path, layout: Layout, problems: Problems) -> Iterator[tuple[int, Any, Sample]]:
    """A line's id is its place from 0, with empty lines counted, so that it leads back to its text."""
    with reporting_errors(path, layout, problems), open_text(path) as file:
        for index, line in enumerate(bounded_lines(file)):
            if line.strip():
                yield index + 1, index, {"text": line.rstrip("\n")}


def _rows(path: Path, layout: Layout, problems: Problems) -> Iterator[tuple[int, Any, Sample]]:
    records = read_records(path, partial(known_among, given={"text": "sentence"}), None, layout, problems)
    for index, (place, record) in enumerate(records):
        cells = {plain(name): cell for name, cell in record.items()}
        if name := next((name for name in _TEXTS if name in cells), None):
            text = "" if cells[name] is None else cells[name]
            yield (
                place,
                cells.get("id", index),
                {"text": text, "prompt_name": cells.get("promptname", prompt_for(name))},
            )
        else:
            problems.add(BAD_ROW, layout.origin.at(place), f"it has no 'text', only {abridge(record)}")
