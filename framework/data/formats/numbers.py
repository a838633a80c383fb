"""Numbers as spreadsheets and people write them: 1,5 and $1,200 and 12%."""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from framework.data.formats.cells import NO_VALUE, as_text, visible

Decimal = Literal[".", ","]

_NO_NUMBER = {"", "?", "-", "--", "\u2013", "\u2014", ".", "none", "missing", "unknown", "nat"}
_NO_NUMBER |= {mark.lower() for mark in NO_VALUE}
_MONEY = r"[A-Z]{0,2}\$|[€£¥₹₩₽]"
_PARTS = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_MONEY})? ?(?P<late>[-+]?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)"
    rf"(?P<gap> ?)(?P<after>%|{_MONEY}|(?:°|[^\W\d_])[\w/]{{0,5}})?"
)
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?([eE][-+]?\d+)?")
_PLAIN = re.compile(r"-?\d{1,30}")
_ONLY_WITH_POINT = re.compile(r"-?[0-9]{1,30}\.(?![0-9]{3}$)[0-9]{1,30}")  # 1.200 may be over a thousand.
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u2009\u2019\u2212", "   '-")
_TYPOGRAPHY |= {0xFEE0 + ord(mark): ord(mark) for mark in "0123456789.,-%"}  # Their full-width forms.
_SWAPPED, _GROUPING = str.maketrans(".,", ",."), str.maketrans("", "", ", '")
_LONGEST = 400  # Characters.


class Written(NamedTuple):
    values: dict[str, float]  # By each decimal mark under which it is a number.
    unit: str
    is_spaced: bool  # As 12 kg is, and 4WD is not.


class Value(float):
    """A number that has been read already."""


def is_missing(cell: Any) -> bool:
    """Return whether a cell counts as empty in a column of numbers or dates."""
    return visible(as_text(cell, "number")).lower() in _NO_NUMBER


@functools.lru_cache(maxsize=2**17)  # Finding a column's kind, unit and decimal mark each asks about its values.
def written(text: str) -> Written | None:
    if _ONLY_WITH_POINT.fullmatch(text):
        return Written({".": float(text)}, "", True)
    text = visible(text).translate(_TYPOGRAPHY)
    text = f"-{text[:-1]}" if text.endswith("-") and text[:1].isdigit() else text  # As SAP writes it.
    is_debt = text.startswith("(") and text.endswith(")")  # As accountants write a negative number.
    if len(text) > _LONGEST or not (parts := _PARTS.fullmatch(text[1:-1] if is_debt else text)):
        return None
    unit = parts["before"] or parts["after"] or ""
    sign = -1 if is_debt or "-" in (parts["sign"], parts["late"]) else 1
    spellings = {".": parts["digits"], ",": parts["digits"].translate(_SWAPPED)}
    values = {
        mark: sign * float(digits.translate(_GROUPING)) / (100 if unit == "%" else 1)
        for mark, digits in spellings.items()
        if _WITH_POINT.fullmatch(digits)
    }
    has_two_units = parts["before"] and parts["after"]  # As $5k has.
    return (
        Written(values, unit, bool(parts["gap"]) or not unit[:1].isalpha() or "$" in unit)
        if values and not has_two_units
        else None
    )


class NumberFormat(NamedTuple):
    decimal: str = "."
    unit: str = ""

    def read(self, cell: Any) -> float | None:
        """Return None for a missing cell. For a bad one, raise a ValueError that continues "its column is"."""
        if isinstance(cell, Value):
            return cell
        if is_missing(cell):
            return None
        if isinstance(cell, timedelta):
            return cell.total_seconds()
        text = str(int(cell)) if isinstance(cell, bool) else str(cell)
        if self.unit != "%" and _PLAIN.fullmatch(text):
            return float(text)
        found, mark = written(text), self.decimal if isinstance(cell, str) else "."
        if found is None or not all(map(math.isfinite, found.values.values())):
            raise ValueError(f"{text!r:.40}, which is no number")
        if mark not in found.values:
            raise ValueError(f"{text!r:.40}, and other cells have '{mark}' as their decimal mark")
        if found.unit != self.unit and (found.unit or (self.unit == "%" and found.values[mark])):
            raise ValueError(f"{text!r:.40}, and the column is in {self.unit or 'no unit'}")
        return found.values[mark]


def usual_unit(cells: Iterable[str]) -> str:
    units = Counter(found.unit for found in map(written, cells) if found)
    named = [unit for unit, count in units.most_common() if unit and 2 * count >= units[""]]
    return named[0] if named else ""


def decimal_marks(
    columns: Mapping[str, Collection[str]], separator: str | None, given: Decimal | None
) -> dict[str, str | None]:
    """Return each column's own mark, else the `given` one, else that of the file's other numbers, or None."""
    found = {name: [own for own in map(written, cells) if own] for name, cells in columns.items()}
    shown = {name: _shown_by(own) for name, own in found.items() if 2 * len(own) >= len(columns[name])}
    usual = set(shown.values()) - {None}
    if separator == ";" and "." in usual:  # Such a file's 1.2 may be a version, beside prices such as 101.541.
        usual = set()

    def mark_of(name: str) -> str | None:
        if mark := shown.get(name) or given or (min(usual, key=str) if len(usual) == 1 else None):
            return mark
        unclear = [own.values for own in found[name] if len(set(own.values.values())) > 1]
        has_commas = any(abs(values["."]) > abs(values[","]) for values in unclear)
        return None if unclear and (has_commas or separator == ";") else "."

    return {name: mark_of(name) for name in columns}


def unclear_decimal(name: str, cells: Iterable[str]) -> str:
    example = next(cell for cell in cells if (own := written(cell)) and len(set(own.values.values())) > 1)
    return f"in '{name}', the mark in {example} may end the whole number or group its thousands"


def _shown_by(numbers: Collection[Written]) -> str | None:
    marks = Counter(mark for own in numbers if len(own.values) == 1 for mark in own.values)
    return marks.most_common(1)[0][0] if marks else "." if any(own.unit in ("$", "£") for own in numbers) else None
