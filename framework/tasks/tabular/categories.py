"""From a cell to a category's number. An export's example.py holds a copy of these functions, so they stand alone."""

import re
from decimal import Decimal


def plain_category(text: str) -> str:
    """What is left of a category once a tool has read it as a number: 007 becomes 7, 1.50 is 1.5, and True is 1."""
    if re.fullmatch(r"[-+]?[0-9]{1,25}(\.[0-9]{1,25})?", text):
        return f"{Decimal(text).normalize():f}"
    return {"true": "1", "false": "0"}.get(text, text)


def category_numbers(values: list[str]) -> dict[str, int]:
    """Each trained value has its number from 1 on. So has its plain form, unless another value has the same."""
    plain: dict[str, int] = {}
    for number, value in enumerate(values, 1):
        plain[plain_category(value)] = 0 if plain_category(value) in plain else number
    return plain | {value: number for number, value in enumerate(values, 1)}


def category_number(text: str, numbers: dict[str, int]) -> int:
    """0 stands for a category that training never saw."""
    return numbers.get(text) or numbers.get(plain_category(text), 0)
