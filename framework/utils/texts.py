"""Texts that are still growing."""

from collections.abc import Iterable


def without_start_of(marks: Iterable[str], text: str) -> str:
    """Cut off the longest end of `text` that may yet become one of the marks."""
    places = (
        place
        for mark in marks
        for place in range(max(0, len(text) - len(mark)), len(text))
        if mark.startswith(text[place:])
    )
    return text[: min(places, default=len(text))]
