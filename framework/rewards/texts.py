"""Rewards that read a text with a pattern, or measure it. None of them executes or evaluates a text."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from framework.contracts import Sample
from framework.errors import suggest

_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)(\.\d*)?|[-+]?\.\d+", re.ASCII)


class ExactMatch:
    """Gives 1 if a text's answer equals the row's, and else 0.

    Spaces around an answer do not count, and numbers are compared by their value, so `1,000.0` equals `1000`.

    Args:
        column: The column that holds the right answer, or a list of right answers.
        pattern: A regular expression that finds the answer in a text. Its last match counts, or that match's first
            group. Without a pattern, the whole text is the answer.
        column_pattern: A regular expression that finds the answer in the column. By default it is `pattern` if that
            matches there, and else the whole cell is the answer.
        ignore_case: Whether upper and lower case count as equal.
    """

    def __init__(
        self,
        column: str = "answer",
        pattern: str | None = None,
        column_pattern: str | None = None,
        ignore_case: bool = True,
    ) -> None:
        self._column, self._ignore_case = column, ignore_case
        self._pattern, self._column_pattern = (own and _compiled(own) for own in (pattern, column_pattern))

    def __call__(self, texts: Sequence[str], rows: Sequence[Sample]) -> list[float]:
        answers = [_last_match(self._pattern, text) if self._pattern else text for text in texts]
        return [
            float(answer is not None and self._comparable(answer) in self._right_answers(row))
            for answer, row in zip(answers, rows, strict=True)
        ]

    def check(self, row: Sample) -> None:
        self._right_answers(row)

    def _right_answers(self, row: Sample) -> list[str | Decimal]:
        if self._column not in row:
            raise ValueError(f"it has no column '{self._column}'. {suggest(self._column, row)}")
        cell = row[self._column]
        cells = cell if isinstance(cell, list) else [cell]
        if not cells or not all(isinstance(own, str | int | float) and str(own).strip() for own in cells):
            raise ValueError(f"its '{self._column}' is {cell!r:.60}, and must be a text, a number or a list of those")
        return [self._comparable(self._answer_in(own)) for own in cells]

    def _answer_in(self, cell: Any) -> str:
        text = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)  # Not as 1e-05.
        pattern = self._column_pattern or self._pattern
        found = _last_match(pattern, text) if pattern else None
        if found is None and self._column_pattern:
            raise ValueError(f"column_pattern finds nothing in its '{self._column}', {text!r:.60}")
        return text if found is None else found

    def _comparable(self, answer: str) -> str | Decimal:
        if _NUMBER.fullmatch(answer := answer.strip()):
            return Decimal(answer.replace(",", ""))
        return answer.casefold() if self._ignore_case else answer


class Format:
    """Gives 1 if a whole text matches a pattern, and else 0.

    Args:
        pattern: A regular expression, in which a dot also matches a line break.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = _compiled(pattern)

    def __call__(self, texts: Sequence[str], rows: Sequence[Sample]) -> list[float]:
        return [float(self._pattern.fullmatch(text) is not None) for text in texts]


class LengthPenalty:
    """Gives 0 for a short text, and falls evenly to -1 for a long one.

    Args:
        start: The number of characters up to which a text gets 0.
        end: The number of characters from which a text gets -1.
    """

    def __init__(self, start: NonNegativeInt = 0, end: PositiveInt = 1000) -> None:
        if end <= start:
            raise ValueError(f"end must be above start, {start:,}.")
        self._start, self._end = start, end

    def __call__(self, texts: Sequence[str], rows: Sequence[Sample]) -> list[float]:
        return [max(-1.0, min(0.0, (self._start - len(text)) / (self._end - self._start))) for text in texts]


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"{pattern!r:.100} is no regular expression: {error}.") from None


def _last_match(pattern: re.Pattern[str], text: str) -> str | None:
    """Of several groups, as in alternatives, the first that has matched counts."""
    if not (matches := list(pattern.finditer(text))):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
