"""All that is wrong with a dataset's files, reported at once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from framework.errors import DataError
from framework.utils.files import write_text

SHOWN = 5  # This many problems of each kind are shown.
_KEPT = 100_000
PLACES_A_PART = 2**36


class Origin(NamedTuple):
    """A file, and what its rows are counted in."""

    name: str
    unit: str = "line"
    # With several files, this has each one's name and unit, and a place says which file.
    parts: Sequence[Sequence[str]] = ()

    def at(self, number: int | None) -> str:
        if number is None:
            return self.name
        if self.parts:
            name, unit = self.parts[number // PLACES_A_PART]
            return Origin(name, unit).at(number % PLACES_A_PART)
        return f"{self.name}:{number}" if self.unit == "line" else f"{self.name}, {self.unit} {number}"


@dataclass(frozen=True)
class Kind:
    title: str
    remedy: str


class Problems:
    def __init__(self, subject: str = "the annotations") -> None:
        self._subject = subject
        self._lines: dict[Kind, list[str]] = {}
        self._counts: dict[Kind, int] = {}
        self._places: set[str] = set()

    def __len__(self) -> int:
        return sum(self._counts.values())

    def add(self, kind: Kind, place: str, detail: str) -> None:
        self._counts[kind] = self._counts.get(kind, 0) + 1
        if self._counts[kind] <= _KEPT:
            self._lines.setdefault(kind, []).append(f"  {place}: {detail:.400}")
            self._places.add(place)

    def has_place(self, place: str) -> bool:
        return place in self._places

    def raise_if_any(self, full_list: Path | None) -> None:
        if not self:
            return
        noun = "problems" if len(self) > 1 else "problem"
        lines = [f"{self._subject} have {len(self):,} {noun}.", *self._report(SHOWN)]
        if full_list and any(count > SHOWN for count in self._counts.values()):
            with suppress(OSError):
                write_text(full_list, "\n".join(self._report(_KEPT)) + "\n")
                lines.append(f"The whole list is in {full_list}")
        raise DataError("\n".join(lines))

    def _report(self, shown: int) -> Iterable[str]:
        for kind, lines in self._lines.items():
            yield f"{kind.title} ({self._counts[kind]:,}). {kind.remedy}"
            yield from lines[:shown]
            if self._counts[kind] > shown:
                yield f"  and {self._counts[kind] - shown:,} more"
