"""Any file of tagged texts as samples: a `text`, its `tokens` if it came divided, and its `entities`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.column_values import BAD_ROW
from framework.data.formats import spreadsheets
from framework.data.formats.cells import as_label, as_list, as_text
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import READ_ERRORS, is_parquet, kind_of, open_text, read_records
from framework.errors import abridge
from framework.tasks.token_classification.data.columns import LINES, by_role, role_of
from framework.tasks.token_classification.data.conll import Names, cells_of, conll_records
from framework.tasks.token_classification.data.spans import Entity, checked, entities_of
from framework.tasks.token_classification.scheme import Scheme
from framework.tasks.token_classification.words import bounds_of, joined

BAD_TAG = Kind("Tags that no scheme allows", "A tag is O, or B, I, E, S, L or U with a label, as in B-PER.")
NO_TEXT = Kind("Rows without a text", "Give `text` or `tokens`, or name yours as in dataset.columns.text=NAME.")

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", *spreadsheets.SUFFIXES)


@dataclass
class Reader:
    path: Path
    names: Names = field(default_factory=dict)  # The user's, by role.
    tag_names: Sequence[str] | None = None
    wants_entities: bool = True

    def samples(self, layout: Layout, problems: Problems) -> Records:
        scheme, labelled = self._survey() if self.wants_entities else (Scheme([]), set())
        for place, cells in self._records(layout, problems):
            if cells.get("tokens") in (None, "") and "text" not in cells:
                problems.add(NO_TEXT, layout.origin.at(place), f"it has {abridge(cells['all'])}")
                continue
            is_labelled = str(cells.get("split")) in labelled
            try:
                text, words = _text_and_words(cells)
                sample: dict[str, Any] = {name: cells[name] for name in ("id", "split") if name in cells}
                if is_labelled and words is None:
                    sample["entities"] = entities_of(cells.get("entities"), text)
                elif is_labelled and words is not None:
                    tags = self._tags(cells)
                    sample["entities"] = _entities_of_tags(text, words, tags, scheme)
                    for number, fault in scheme.faults(tags):
                        problems.add(
                            BAD_TAG, layout.origin.at(cells[LINES][number] if LINES in cells else place), fault
                        )
                if text.strip() or not is_labelled:
                    yield place, sample | {"text": text, "tokens": words}
            except ValueError as error:
                problems.add(BAD_ROW, layout.origin.at(place), str(error))

    def _survey(self) -> tuple[Scheme, set[str]]:
        """Return the file's scheme, and its splits that have targets. A tool may write none for a text without any."""
        tags, labelled = set[str](self.tag_names or ()), set[str]()
        for _, cells in self._records(Layout(Origin("")), Problems()):
            if any(cells.get(role) not in (None, "") for role in ("tags", "entities")):
                labelled.add(str(cells.get("split")))
            with suppress(ValueError):  # The second pass reports it.
                tags.update(self._tags(cells) if _has_tags(cells) else ())
        return Scheme(sorted(tags)), labelled

    def _tags(self, cells: Mapping[str, Any]) -> list[str]:
        tags, names = list(map(as_label, _cells(cells.get("tags")) or ())), self.tag_names or ()
        return [names[int(tag)] if tag.isdecimal() and int(tag) < len(names) else tag for tag in tags]

    def _records(self, layout: Layout, problems: Problems) -> Records:
        if not self._is_table():
            return conll_records(self.path, self.names, self.wants_entities, layout, problems)

        def score(header: list[str]) -> int:
            return sum(role_of(name, self.names) is not None for name in header)

        records = read_records(self.path, score, None, layout, problems, metadata="classes")
        # Label Studio keeps the text under `data`.
        flat = ((place, {**own, **own["data"]} if isinstance(own.get("data"), dict) else own) for place, own in records)
        return _sentences((place, _with_tokens(by_role(own, self.names)) | {"all": list(own)}) for place, own in flat)

    def _is_table(self) -> bool:
        """Any other file is CoNLL, whose name may end in anything."""
        if is_parquet(self.path) or kind_of(self.path) in _TABLES or not self.path.is_file():
            return True
        try:
            with open_text(self.path) as file:
                head = [cells for line in file.read(2**16).split("\n") if (cells := cells_of(line))]
        except READ_ERRORS:
            return False
        roles = {role_of(cell, self.names) for cell in head[0]} if head and kind_of(self.path) == ".tsv" else set()
        has_lists = "tokens" in roles and any(" " in cell for cells in head[1:3] for cell in cells)
        return has_lists or "sentence_id" in roles or ("text" in roles and None not in roles)


def _sentences(records: Records) -> Iterator[tuple[int, dict[str, Any]]]:
    """Join the rows of a table that has one for each token. A new `sentence_id` begins a sentence, or an empty row."""
    held: dict[str, Any] = {}
    for place, cells in records:
        if not _is_one_token(cells):
            if held:
                yield held[LINES][0], held
            held = {}
            yield place, cells
            continue
        if held and "sentence_id" in cells:
            is_new = cells["sentence_id"] not in ("", None, held["sentence_id"])
        else:
            is_new = not held or place > held[LINES][-1] + 1
        if is_new:
            if held:
                yield held[LINES][0], held
            held = {name: cells[name] for name in ("sentence_id", "split") if name in cells}
        for name, value in (cells | {LINES: place}).items():
            if name in ("tokens", "tags", LINES):
                held.setdefault(name, []).append(value)
    if held:
        yield held[LINES][0], held


def _is_one_token(cells: Mapping[str, Any]) -> bool:
    """Its tag tells, since a token may hold anything. Without tags, only a `sentence_id` joins rows."""
    word = cells.get("tokens")
    telling = cells.get("tags", word if "sentence_id" in cells else None)
    is_one = isinstance(telling, str | int) and not re.search(r" |\[.*\]", str(telling).strip())
    return is_one and isinstance(word, str | int)


def _cells(cell: Any) -> list[Any] | None:
    """A list, or its text as a program prints it, or its elements with spaces between them."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None if cell is None else [cell]
    listed = as_list(cell) if re.fullmatch(r"(?s)\[(?! .* \]$).*\]", cell.strip()) else None  # "[ 1 ]" is three words.
    return (cell.split() or None) if listed is None else listed


def _words(cell: Any) -> list[str] | None:
    """spaCy and Prodigy write an object for each token, beside the text."""
    listed = _cells(cell)
    if listed is None or any(isinstance(word, dict) for word in listed):
        return None
    return [as_text(word, "token") for word in listed]


def _has_tags(cells: Mapping[str, Any]) -> bool:
    """A column such as `labels` may hold tags or spans. Beside one that can only hold spans, it holds neither."""
    tags, spans = cells.get("tags"), cells.get("entities")
    if spans is not None and spans is not tags and cells.get("tokens") is None:
        return False
    with suppress(ValueError):  # Reading it as spans reports that.
        listed = _cells(tags) or []
        return bool(listed) and not any(isinstance(tag, list | tuple | dict) for tag in listed)
    return False


def _with_tokens(cells: dict[str, Any]) -> dict[str, Any]:
    """A text that has tags is divided at its spaces, unless it is a list already."""
    if "tokens" in cells or "text" not in cells or not _has_tags(cells):
        return cells
    text = cells["text"]
    return cells | {"tokens": text, "text": text if isinstance(text, str) else None}


def _text_and_words(cells: Mapping[str, Any]) -> tuple[str, list[str] | None]:
    """There are no words where spans were marked in the text, whatever its tokens are."""
    text, words = as_text(cells.get("text")), _words(cells.get("tokens"))
    if words is None or (text and "entities" in cells and not _has_tags(cells)):
        return text, None
    return text if bounds_of(words, text) else joined(words), words


def _entities_of_tags(text: str, words: list[str], tags: list[str], scheme: Scheme) -> list[Entity]:
    if len(tags) != len(words):
        raise ValueError(f"it has {len(words):,} tokens and {len(tags):,} tags")
    bounds = bounds_of(words, text) or []
    return checked(((bounds[first][0], bounds[stop - 1][1], label) for first, stop, label in scheme.spans(tags)), text)
