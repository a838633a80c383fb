"""The lines of a text file, up to a length that no row needs."""

from collections.abc import Iterator
from itertools import count
from typing import TextIO

MAX_ROW = 20_000_000  # Characters.


class LongLine(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(f"it has over {MAX_ROW:,} characters")
        self.number = number


def bounded_lines(file: TextIO) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(MAX_ROW + 1)):
            return
        if len(line) > MAX_ROW:
            raise LongLine(number)
        yield line
