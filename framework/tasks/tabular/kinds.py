"""Which kind each column is, by its values in the training file."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from framework.data.formats.cells import folded
from framework.data.formats.dates import looks_like_date
from framework.data.formats.numbers import usual_unit, written
from framework.data.processors import audio_io, image_io
from framework.errors import SettingError, abridge
from framework.tasks.tabular.column import Column, ColumnKind
from framework.tasks.tabular.profile import NESTED, Profile

Counts = Mapping[str, int]  # It counts the cells that are not missing.

_MOST, _SOME = 0.8, 0.3  # Shares of a column's rows.
_FEW_VALUES, _MOST_GRADES, _FEWEST_JUDGED = 10, 20, 30
_IMAGES, _SOUNDS = tuple(image_io.SUFFIXES), tuple(audio_io.SUFFIXES | audio_io.TO_CONVERT)
# pandas and R give row numbers these names.
_ROW_NUMBERS = re.compile(r"column_1|unnamed:_0(\.\d)?|index_level_0|_index_level_0_|\.\.\.1")
_NAMES_AN_ID = re.compile(r"(^|[\s_.-])(?i:id|uuid|guid|key|index|idx|no|nr|number|row)\.?$|[a-z]I[dD]$")


class Guess(NamedTuple):
    kind: ColumnKind | None  # None leaves the column out.
    doubt: str = ""
    is_unclear: bool = False  # Whether the guess may lose what the column holds.


def choose_columns(
    profile: Profile, taken: Collection[str], given: Mapping[str, ColumnKind]
) -> tuple[list[Column], dict[str, Guess]]:
    """The inputs among the columns that are not `taken`, and what is doubtful about any."""
    given, taken, columns, doubts = (
        {folded(name): kind for name, kind in given.items()},
        set(map(folded, taken)),
        [],
        {},
    )
    for name in (name for name in profile.counts if folded(name) not in taken):
        counts = profile.present(name)
        doubts[name] = Guess(given[folded(name)]) if folded(name) in given else _guess(name, counts)
        if kind := doubts[name].kind:
            columns.append(Column(name=name, kind=kind, unit=usual_unit(counts) if kind == "number" else ""))
    for role in ("image", "audio"):
        if len(names := [column.name for column in columns if column.kind == role]) > 1:
            raise SettingError("dataset.ignore", f"a model takes one {role} column. Keep one of {abridge(names)}.")
    if not columns:
        raise SettingError("dataset.kinds", f"{profile.name} has no column to predict from. Name one, with its kind.")
    return columns, {name: guess for name, guess in doubts.items() if guess.doubt}


def _guess(name: str, counts: Counts) -> Guess:
    if not counts:
        return Guess(None, "is empty, and is left out")
    if NESTED in counts:
        return Guess(None, "holds lists or objects, which no kind reads", is_unclear=True)

    def share(holds: Callable[[str], object]) -> float:
        return sum(count for cell, count in counts.items() if holds(cell)) / sum(counts.values())

    if share(lambda cell: cell.lower().endswith(_IMAGES)) >= _MOST:
        return Guess("image")
    if share(lambda cell: cell.lower().endswith(_SOUNDS)) >= _MOST:
        return Guess("audio")
    unit = usual_unit(counts) if len(counts) > _FEW_VALUES else ""

    def is_number(cell: str) -> bool:
        return bool((found := written(cell)) and (found.is_spaced or found.unit == unit))

    numbers, dates = share(is_number), share(looks_like_date)
    if _is_id(name, counts, numbers, dates):
        return Guess(None, "" if _ROW_NUMBERS.fullmatch(folded(name)) else "looks like an id, and is left out")
    if dates >= _MOST:
        return Guess("date")
    if numbers >= _MOST and share(re.compile(r"0\d+").fullmatch) and share(str.isdigit) >= _MOST:
        return Guess("category", "has numbers that begin with 0, as codes do, and is read as categories")
    if numbers == 1 or (numbers >= _MOST and len(counts) > _FEW_VALUES):
        return Guess("number")
    words = sum(cell.count(" ") + 1 for cell in counts) / len(counts)
    is_mostly_distinct = len(counts) > sum(counts.values()) / 2
    if len(counts) > _FEW_VALUES and (words >= 5 or (is_mostly_distinct and (words >= 2 or _has_no_spaces(counts)))):
        return Guess("text")
    if max(numbers, dates) >= _SOME or share(lambda cell: re.fullmatch(r"[\W\d]*\d[\W\d]*", cell)) >= _SOME:
        odd = next((cell for cell in counts if not is_number(cell) and not looks_like_date(cell)), min(counts))
        doubt = f"holds numbers or dates, but also {odd!r:.40}"
        # A few values are learnt as categories as well as they would be as numbers.
        if len(counts) > _MOST_GRADES and max(numbers, dates) >= _SOME:
            return Guess("category", doubt, is_unclear=True)
        return Guess("category", f"{doubt}, and is read as categories")
    return Guess("category")


def _is_id(name: str, counts: Counts, numbers: float, dates: float) -> bool:
    if max(counts.values()) > 1 or dates >= _MOST or any(" " in cell for cell in counts) or _has_no_spaces(counts):
        return False
    if all(cell.isdecimal() and len(cell) < 30 for cell in counts):
        values = list(map(int, counts))
        counts_rows = len(values) >= _FEWEST_JUDGED and min(values) <= 1 and max(values) - min(values) < len(values)
        return counts_rows or bool(_ROW_NUMBERS.fullmatch(folded(name)) or _NAMES_AN_ID.search(name))
    return numbers < _MOST and len(counts) >= _FEWEST_JUDGED


def _has_no_spaces(counts: Counts) -> bool:
    """Sentences in Chinese, Japanese or Thai."""
    return sum(len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", cell)) for cell in counts) > 8 * len(counts)
