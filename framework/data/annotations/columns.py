"""From a user's records to rows: which column plays which role."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal

from framework.data.annotations.label_columns import LabelReader, TargetReader, flag_columns, from_flags
from framework.data.annotations.pairs import LABELS_OF_PAIRS, SECOND_TEXTS, holds_sentences, is_total, known_pair
from framework.data.annotations.rows import LABEL_ROLES, NUMBERS, AnnotatedRow
from framework.data.annotations.sound_parts import (
    PART_ROLES,
    UNREAD_PARTS,
    known_part,
    known_segment,
    part_of,
    unread_start,
)
from framework.data.builder import SPLIT_NAMES
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_file, as_flag, as_id, as_split, as_text, filled, folded
from framework.data.formats.layout import Layout, Records
from framework.errors import abridge

Role = Literal[
    "id", "image", "features", "text", "text_pair", "label", "labels", "answers", "split",
    "audio", "video", "start", "end", "duration", "image_pair",
]  # fmt: skip
Named = dict[Role, str | list[str] | None]
NO_LABELS: Named = {"label": None, "labels": None, "answers": None, "split": None}
Record = Mapping[str, Any]
LabelsOf = Callable[[Record, Mapping[str, str]], list[str] | None]  # It also takes the record's column for each role.
Finish = Callable[[AnnotatedRow, Record], AnnotatedRow]  # Adds what no role holds. It may raise ValueError.

_USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "question_id"),
    "image": ("image", "img", "image_path", "file_name", "filename"),
    "features": ("features",),
    "text": ("text", "question", "caption", "sentence"),
    "label": ("label", "answer"),
    "labels": ("labels",),
    "answers": ("answers",),
    "split": ("split",),
}
# Taken only for a model that listens, so that other runs read their files as before.
_NAMES_OF_SOUND = ("audio", "sound", "wav", "audio_path", "audio_filepath", "file_name", "filename", "file", "path")
_NAMES_OF_VIDEO = ("video", "clip", "video_path", "video_file", "video_name", "file_name", "filename", "file", "path")
_NAMES_OF_HELD_OUT = ("holdout", "hold-out", "heldout", "held-out", "eval", "evaluation")
FIRST_ROWS = 1000  # They show what a file's columns are, and how its labels are written.

MISSING_COLUMN = Kind("Missing columns", "Name yours as in dataset.columns.text=title, or rename them.")
UNCLEAR_LABELS = Kind("Labels that can be read in two ways", "Say which is meant.")
SEVERAL_TEXTS = Kind(
    "Several columns of text",
    "Name the first in dataset.columns.text, and a second in dataset.columns.text_pair, or set that to null.",
)
BAD_CELL = Kind("Cells that cannot be used", "Correct them, or remove their rows.")


def candidate_names(usual: Mapping[str, Sequence[str]], named: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the folded names that each role's column may have: the config's, or else the usual ones that are free."""
    own = {role: [folded(name) for name in _listed(names)] for role, names in named.items()}
    taken = set(chain.from_iterable(own.values()))
    return {role: [name for name in names if name not in taken] for role, names in usual.items()} | own


def match_columns(candidates: Mapping[str, list[str]], names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return a file's columns by their folded names, and by their roles. A role takes its first candidate."""
    present = {folded(name): name for name in reversed(list(names))}
    return present, {role: present[name] for role, own in candidates.items() for name in own[::-1] if name in present}


class Columns:
    """Names match whatever their case, and a space or a hyphen matches an underscore."""

    def __init__(self, named: Named, required: Collection[str], labels: LabelReader, needs_input: bool = True) -> None:
        self._needs_input = needs_input
        self._named: dict[str, Any] = {str(role): name for role, name in named.items()}
        self._required, self._labels = set(required), labels
        if odd := [role for role, name in named.items() if isinstance(name, list) and role not in LABEL_ROLES[:2]]:
            raise ValueError(f"columns.{odd[0]} takes one column. Only label and labels take a column for each class.")
        self._names_labels = any(self._named.get(role) for role in LABEL_ROLES)
        usual = {role: () if self._names_labels and role in LABEL_ROLES else own for role, own in _USUAL_NAMES.items()}
        if "audio" in self._required:
            others = [name for name in _NAMES_OF_SOUND if name not in usual["image"]]
            images = {} if "image" in self._required else {"image": ()}
            usual = usual | images | {"audio": _NAMES_OF_SOUND if images else tuple(others)}
        if "video" in self._required:  # A name such as `file_name` then means the video.
            usual = {role: tuple(name for name in own if name not in _NAMES_OF_VIDEO) for role, own in usual.items()}
            usual |= {"video": _NAMES_OF_VIDEO} | ({} if "image" in self._required else {"image": ()})
            self._required -= {"audio"}  # Without a column of its own, the sound is the video's.
        self._candidates = candidate_names(usual, self._named)

    def trust(self, classes: Sequence[str]) -> None:
        """These are classes, though one be called NA."""
        self._labels = replace(self._labels, no_value=set(self._labels.no_value) - set(classes))

    def use_decimal(self, mark: Any) -> None:
        self._labels = replace(self._labels, decimal=mark)

    def score(self, header: list[str]) -> int:
        return len(self.find(header))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Role -> column."""
        present, found = match_columns(self._candidates, names)
        # To a table, the times are inputs.
        if found.keys() & {"audio", "video"} and "start" not in self._named and self._needs_input:
            unread = [name for name in present if present[name] not in found.values()]
            part = known_segment(unread) if "video" in found else known_part(unread)
            found |= {role: present[name] for role, name in part.items() if role not in self._named}
        if "image_pair" in self._required:
            found |= self._pair("image", present, found)
        found |= self._pair("text", present, found)
        return self._of_text_pairs(present, found) if "text_pair" in found else found

    def _pair(self, role: str, present: Mapping[str, str], found: Mapping[str, str]) -> dict[str, str]:
        if f"{role}_pair" in self._named or (role in self._named and role not in found):
            return {}
        taken = folded(found[role]) if role in found else None
        free = {name for name in present if name == taken or present[name] not in found.values()}
        pair = known_pair(role, free, taken, role in self._named)
        return {role: present[pair[0]], f"{role}_pair": present[pair[1]]} if pair else {}

    def _of_text_pairs(self, present: Mapping[str, str], found: dict[str, str]) -> dict[str, str]:
        """Sets of pairs have their own names for labels, and other meanings for two usual names."""
        labels = [present[name] for name in LABELS_OF_PAIRS if name in present]
        if labels and not {*found, *self._named} & {*LABEL_ROLES}:
            found["label"] = labels[0]
        if "text" in self._required and "image" not in self._required:
            # A question has many candidates, and STS-B names the corpus that a pair is from.
            others = {("id", "question_id"), ("image", "filename")}
            return {
                role: own for role, own in found.items() if role in self._named or (role, folded(own)) not in others
            }
        return found

    def label_role(self, found: Collection[str]) -> str | None:
        return next((role for role in reversed(LABEL_ROLES) if role in found), None)

    def rows(
        self, records: Records, layout: Layout, problems: Problems, finish: Finish | None = None
    ) -> Iterator[AnnotatedRow]:
        """Most of the first records say which columns the file has. One that differs is a problem."""
        if not (first := list(islice(records, FIRST_ROWS))):
            return
        some = [record for _, record in first]
        names, counts = list(dict.fromkeys(chain.from_iterable(some))), Counter(chain.from_iterable(some))
        usual = {role: name for role, name in self.find(names).items() if self._is_usual(role, counts[name], len(some))}
        labels_of = self.describe(some, names, usual, layout, problems)
        keys: Any = None
        for index, (place, record) in enumerate(chain(first, records)):
            if record.keys() != keys:
                keys, found = record.keys(), self.find(record)
                odd = min((usual.keys() ^ found.keys()) - {*LABEL_ROLES, *PART_ROLES}, default=None)
            try:
                if odd:
                    raise ValueError(f"it has {'no' if odd in usual else 'a'} {odd}, unlike other rows")
                row = _row(place, index, {role: record[name] for role, name in found.items()}, labels_of(record, found))
                if layout.label_role == NUMBERS and is_total(row):
                    raise ValueError("it looks like a row of totals, since it has a score and lacks a text")
                yield finish(row, record) if finish else row
            except ValueError as error:
                problems.add(BAD_CELL, layout.origin.at(place), str(error))

    def describe(
        self, some: Sequence[Record], names: list[str], found: Mapping[str, str], layout: Layout, problems: Problems
    ) -> LabelsOf:
        """Check the columns, and note their roles in `layout`. `some` records show how labels are written."""
        self._check_header(found, names, layout, problems)
        layout.columns = {role: [name] for role, name in found.items() if role not in LABEL_ROLES}
        labels_of = self._label_reader(some, names, found, layout, problems)
        layout.unread = [name for name in names if not any(name in own for own in layout.columns.values())]
        if "split" not in found and "split" not in self._named:
            layout.split_columns = [name for name in layout.unread if _holds_splits(name, some)]
        if "text" in found and "text" in self._required and "text_pair" not in self._named:
            self._check_other_texts(some, found, layout, problems)
        role, noun = ("video", "video") if "video" in found else ("audio", "sound")
        may_name_parts = role in found and "start" not in {*found, *self._named} and self._needs_input
        if may_name_parts and (name := unread_start(some, found[role], layout.unread)):
            problems.add(UNREAD_PARTS, layout.origin.name, f"rows with one {noun} differ in '{name}'")
        return labels_of

    def _check_other_texts(
        self, some: Sequence[Record], found: Mapping[str, str], layout: Layout, problems: Problems
    ) -> None:
        """Refuse an unread column that is named like a text. Of any other that holds sentences, the run warns."""
        if "text_pair" not in found:
            layout.unread_texts = [name for name in layout.unread if holds_sentences(name, some)]
        others = [name for name in layout.unread if folded(name) in _USUAL_NAMES["text"]]
        others += [name for name in layout.unread_texts if folded(name) in SECOND_TEXTS and name not in others]
        if others and "text" not in self._named:
            problems.add(SEVERAL_TEXTS, layout.origin.name, f"it has {abridge(map(repr, [found['text'], *others]))}")

    def _is_usual(self, role: str, count: int, records: int) -> bool:
        return 2 * count >= records or role in (*LABEL_ROLES, *self._required) or bool(self._named.get(role))

    def _check_header(self, found: Mapping[str, str], names: Iterable[str], layout: Layout, problems: Problems) -> None:
        # A split may lack labels. Whether the training split has them is known only once its rows are chosen.
        wanted = (self._required | {role for role, name in self._named.items() if name}) - {*LABEL_ROLES, "split"}
        if "image" in found and not self._named.get("features"):
            wanted -= {"features"}  # Their files are then named after the images.
        if not wanted and not found.keys() & {"image", "features", "text"} and self._needs_input:
            wanted = {"image", "text"}
        for role in sorted(wanted - found.keys()):
            sought = " or ".join(f"'{name}'" for name in self._candidates.get(role, [role])) or "column"
            problems.add(MISSING_COLUMN, layout.origin.name, f"no {sought} for the {role}, only {abridge(names)}")

    def _label_reader(
        self, some: Sequence[Record], names: list[str], found: Mapping[str, str], layout: Layout, problems: Problems
    ) -> LabelsOf:
        role, reader = self.label_role(found), self._labels
        _refuse_two_label_columns(found, layout, problems)
        if role and role != "answers" and reader.are_numbers:
            columns = self._class_columns(some, names, found, layout, problems) or [found[role]]
            layout.label_role, layout.classes, layout.columns["label"] = NUMBERS, columns, columns
            return TargetReader(columns, some, reader.decimal, layout, problems)
        if not reader.are_numbers and (columns := self._class_columns(some, names, found, layout, problems)):
            layout.label_role, layout.classes = role or "label", columns
            layout.columns[layout.label_role] = columns
            return lambda record, _: from_flags(record, columns, role or "label")
        if role:
            layout.columns[role] = [found[role]]
        if role == "labels" and (positions := reader.multi_hot_classes([record.get(found[role]) for record in some])):
            layout.classes, reader = positions, replace(reader, positions=positions)
        read = {"label": reader.one, "labels": reader.several, "answers": reader.answers}

        def labels_of(record: Record, own: Mapping[str, str]) -> list[str] | None:
            known = layout.label_role = layout.label_role or role or self.label_role(own)  # The first may have none.
            return read[known](record[own[known]]) if known and known in own else None

        return labels_of

    def _class_columns(
        self, some: Sequence[Record], names: list[str], found: Mapping[str, str], layout: Layout, problems: Problems
    ) -> list[str]:
        """A column of 0 and 1 for each class: those that the config lists, or else those that leave no doubt."""
        if role := self.label_role(found):
            if not isinstance(self._named.get(role), list):
                return []
            present = {folded(name): name for name in names}
            if missing := [name for name in self._candidates[role] if name not in present]:
                problems.add(MISSING_COLUMN, layout.origin.name, f"no {abridge(missing)}, only {abridge(names)}")
            return [present[name] for name in self._candidates[role] if name in present]
        if "label" not in self._required or self._names_labels:
            return []
        if len(columns := flag_columns(some, [name for name in names if name not in found.values()])) < 2:
            return []
        if all(sum(bool(as_flag(record[name])) for name in columns) == 1 for record in some):
            return columns
        detail = f"if its columns of 0 and 1 are the classes, set 'dataset.columns.labels=[{','.join(columns)}]'"
        problems.add(UNCLEAR_LABELS, layout.origin.name, f"{detail} and objective=multi_label")
        return []


def _refuse_two_label_columns(found: Mapping[str, str], layout: Layout, problems: Problems) -> None:
    """`answer` beside `answers` is one of them, and so is `label` beside `labels`."""
    columns = {role: found[role] for role in LABEL_ROLES if role in found}
    if len({folded(name).removesuffix("s") for name in columns.values()}) > 1:
        choices = " or ".join(f"dataset.columns.{role}={name}" for role, name in columns.items())
        problems.add(UNCLEAR_LABELS, layout.origin.name, f"it has several columns of labels. Set {choices}")


def _holds_splits(name: str, some: Sequence[Record]) -> bool:
    if re.fullmatch(r"is_(val|valid|test|train)", folded(name)):
        return True
    cells = {str(cell).strip().lower() for record in some if (cell := record.get(name)) is not None} - {""}
    return bool(cells & SPLIT_NAMES.keys()) and cells <= {*SPLIT_NAMES, *_NAMES_OF_HELD_OUT}


def _row(place: int, index: int, cells: Record, labels: list[str] | None) -> AnnotatedRow:
    return AnnotatedRow(
        place,
        as_id(cells["id"]) if "id" in cells else index,
        as_file(cells["image"], "image") if "image" in cells else None,
        as_text(cells["text"]) if "text" in cells else None,
        labels,
        filled(cells["features"], "features") if "features" in cells else None,
        as_split(cells["split"]) if "split" in cells else None,
        as_file(cells["audio"], "audio") if "audio" in cells else None,
        as_text(cells["text_pair"], "second text") if "text_pair" in cells else None,
        part_of(cells) if "audio" in cells or "video" in cells else None,
        video=as_file(cells["video"], "video") if "video" in cells else None,
        image_pair=as_file(cells["image_pair"], "second image") if "image_pair" in cells else None,
    )


def _listed(names: str | list[str] | None) -> list[str]:
    return names if isinstance(names, list) else [names] if names else []
