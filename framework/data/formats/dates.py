"""Dates and times of day, as numbers."""

import functools
import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime

from dateutil import parser

PARTS = ("day", "month", "weekday", "hour")  # The day counts from 1970.

_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?( ?(z|utc|[-+]\d\d(:?\d\d)?))?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)\b")
_DAYS = (
    r"\d{4}[/.-]\d\d?[/.-]\d\d?|(19|20)\d\d-(0\d|1[012])",
    r"\d\d?[/-]\d\d?[/-](\d{4}|\d\d)|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",
    rf"([a-z]{{3,9}},? )?(\d\d?[ -]{_MONTH}[ ,-]+(\d{{4}}|\d\d)|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})",
    rf"{_MONTH}[ -]\d{{4}}",
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([ t,]+{_TIME})?|{_TIME}", re.IGNORECASE)
_EPOCH = datetime(1970, 1, 1)


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Read two digits as spreadsheets do. The library's rule would move with today's date."""
        return year if year > 99 or century_specified else year + (2000 if year < 30 else 1900)


def looks_like_date(text: str) -> bool:
    return len(text) < 60 and bool(_DATE.fullmatch(text))


def day_comes_first(texts: Iterable[str], otherwise: bool | None = None) -> bool | None:
    pairs = [(int(found[1]), int(found[2])) for found in map(_YEAR_LAST.match, texts) if found]
    if any(first > 12 for first, _ in pairs):
        return True
    return False if any(second > 12 for _, second in pairs) else otherwise


def is_unclear(text: str) -> bool:
    return bool(
        (found := _YEAR_LAST.match(text)) and int(found[1]) != int(found[2]) and day_comes_first([text]) is None
    )


@functools.lru_cache(maxsize=2**16)
def read_date(text: str, day_first: bool | None) -> datetime:
    """Raises ValueError, whose message continues "its column is"."""
    if not looks_like_date(text):
        raise ValueError(f"{text!r:.40}, which is no date")
    if day_first is None and is_unclear(text):
        raise ValueError(f"{text!r:.40}, in which the day or the month may come first. Write the year first")
    both, day_first = _YEAR_LAST.match(text), day_comes_first([text]) if day_first is None else day_first
    if both and int(both[2 if day_first else 1]) > 12:
        raise ValueError(f"{text!r:.40}, and other cells begin with the {'day' if day_first else 'month'}")
    try:
        with warnings.catch_warnings(action="ignore"):
            return parser.parse(text, _Calendar(), dayfirst=bool(both and day_first), default=_EPOCH)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r:.40}, which is no date") from None


def as_numbers(date: datetime) -> list[float]:
    since = date - (_EPOCH.replace(tzinfo=UTC) if date.tzinfo else _EPOCH)
    return [since.total_seconds() / 86_400, date.month, date.weekday(), date.hour + date.minute / 60]
