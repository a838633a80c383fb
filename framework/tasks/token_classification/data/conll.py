"""Files with a token on each line, and an empty line between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.layout import Layout, Records
from framework.data.formats.lines import bounded_lines
from framework.data.formats.records import open_text, reporting_errors
from framework.tasks.common.unspaced import UNSPACED
from framework.tasks.token_classification.data.columns import LINES, role_of
from framework.tasks.token_classification.scheme import looks_like_a_tag

OTHER_COLUMNS = Kind(
    "Lines with other columns",
    "In CoNLL, each line has a token and its tag, with a tab or spaces between them. Whole texts belong in JSONL.",
)
NO_TAGS = Kind("Files whose column of tags is unclear", "Give its number, from 1, as in dataset.columns.tags=4.")
WHOLE_TEXTS = Kind(
    "Files with a text on each line",
    'In CoNLL, each token has a line of its own. Whole texts belong in JSONL, as in {"text": "Anna left."}.',
)

_SURVEYED = 5000  # These first lines tell the columns.
_NUMBER = re.compile(r"\d+([-.]\d+)?")  # In CoNLL-U, 1-2 and 1.1 are no tokens of their own.
_UNSPACED_SENTENCE = re.compile(f"{UNSPACED.pattern}(?:[\u3002\uff01\uff1f]|{UNSPACED.pattern}{{11}})")
Names = Mapping[str, str | int | None]


def conll_records(path: Path, names: Names, wants_tags: bool, layout: Layout, problems: Problems) -> Records:
    """Yield each sentence's `tokens` and `tags`, with the line of each token."""
    with reporting_errors(path, layout, problems):
        with open_text(path) as file:
            opening = list(islice(bounded_lines(file), _SURVEYED))
        separator = _separator_of_csv(first := [line for line in opening if line.strip()])
        if not (head := [cells for line in first if (cells := cells_of(line, separator))]):
            return
        header = head.pop(0) if len(head) > 1 and _is_header(head[0], names) else []
        width = Counter(len(cells) for cells in head if cells[0] != "#" or len(head) == 1).most_common(1)[0][0]
        rows = [cells for cells in head if len(cells) == width and cells[0] != "#"] or head[:1]
        token, tag, is_numbered = _columns(rows, header, names)
        if not {token, tag or 0} <= {*range(width)} or (wants_tags and tag is None and width > 1):
            problems.add(NO_TAGS, str(path), f"it has {width} columns, as in {' '.join(rows[0])!r:.80}")
            return
        if tag is None and not is_numbered and _are_texts(opening, rows):
            problems.add(WHOLE_TEXTS, str(path), f"it begins with {first[0].strip()!r:.80}")
            return
        for lines in _sentences(path, separator, width, header, tag, is_numbered):
            for number, cells in lines:
                if len(cells) != width:
                    detail = f"it has {len(cells)}, and most have {width}: {' '.join(cells)!r:.80}"
                    problems.add(OTHER_COLUMNS, layout.origin.at(number), detail)
            own = [line for line in lines if len(line[1]) == width and (not is_numbered or line[1][0].isdigit())]
            record: dict[str, Any] = {"tokens": [cells[token] for _, cells in own], LINES: [line for line, _ in own]}
            if own:
                yield own[0][0], record | ({} if tag is None else {"tags": [cells[tag] for _, cells in own]})


def cells_of(line: str, separator: str | None = None) -> list[str]:
    """Without the `separator` of CSV, only tabs and plain spaces divide, since a token may be any other white space."""
    if not line.strip():
        return []
    line = re.sub(r"^\ufeff(?=\S)", "", line).strip(" \t\n")  # Each of several joined files may have had a BOM.
    cells = next(csv.reader([line], delimiter=separator)) if separator else line.split("\t" if "\t" in line else " ")
    return [own for cell in cells if (own := cell.strip(" "))]


def _separator_of_csv(lines: list[str]) -> str | None:
    """A spreadsheet may have saved the file with commas or semicolons, or with quotes around each cell."""
    ends = (re.search(r'(?:([,;])"?|(\t)")([^\s,;"]+)"?$', line.rstrip()) for line in lines)
    found = Counter(end[1] or end[2] for end in ends if end and looks_like_a_tag(end[3]))
    return next((separator for separator, count in found.items() if 2 * count > len(lines)), None)


def _is_header(cells: list[str], names: Names) -> bool:
    return {"tokens", "tags"} <= {role_of(cell, names) for cell in cells}


def _columns(rows: list[list[str]], header: list[str], names: Names) -> tuple[int, int | None, bool]:
    """Return the columns of the token and the tag, and whether the first one counts the tokens."""
    columns = list(zip(*rows, strict=True))
    given = {role_of(cell, names): number for number, cell in enumerate(header)}
    given |= {role: int(str(own)) - 1 for role, own in names.items() if str(own).isdigit()}
    is_numbered = len(columns) > 2 and all(map(_NUMBER.fullmatch, columns[0]))
    of_tags = [number for number, own in enumerate(columns) if 2 * sum(map(looks_like_a_tag, own)) > len(own)]
    # CoNLL-2003 has the tags of phrases before those of entities. GermEval, which numbers, has nested ones after them.
    found = of_tags[0 if is_numbered else -1] if of_tags else 1 if len(columns) == 2 else None
    tag = given.get("tags", found) if len(columns) > 1 else None
    return given.get("tokens", int(is_numbered or tag == 0)), tag, is_numbered


def _are_texts(lines: list[str], rows: list[list[str]]) -> bool:
    """Texts that have equally many words, as a single one does, would pass for tokens with further columns."""
    if len(rows[0]) == 1:
        return 2 * sum(bool(_UNSPACED_SENTENCE.search(token)) for (token,) in rows) > len(rows)
    return not re.search(r"\t|\n\s*\n", "".join(lines).strip())


def _sentences(
    path: Path, separator: str | None, width: int, header: list[str], tag: int | None, is_numbered: bool
) -> Iterator[list[tuple[int, list[str]]]]:
    lines: list[tuple[int, list[str]]] = []
    with open_text(path) as file:
        for number, line in enumerate(bounded_lines(file), 1):
            cells = cells_of(line, separator)
            if not cells or cells == header or cells[0].upper() == "-DOCSTART-":
                yield lines
                lines = []
            elif line[0].isspace() and len(cells) == width - 1:  # Its token is a space.
                lines.append((number, ["", *cells]))
            elif lines or not _is_comment(cells, width, tag, is_numbered):
                lines.append((number, cells))
    yield lines


def _is_comment(cells: list[str], width: int, tag: int | None, is_numbered: bool) -> bool:
    """A sentence may also begin with the token #, unless its tokens are numbered."""
    if cells[0].partition(" ")[0] != "#":
        return False
    return is_numbered or len(cells) != width or (width > 2 and tag is not None and not looks_like_a_tag(cells[tag]))
