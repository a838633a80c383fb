"""Which of a model's tokens make one word. A word gets the tag of its first token, so no entity is half a word."""

import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from framework.data.formats.cells import as_text
from framework.data.processors.windows import Token
from framework.tasks.common.unspaced import UNSPACED

Bounds = list[tuple[int, int]]  # The start and end of each word in its text.


def as_words(value: Any) -> list[str] | None:
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError('it must be a list of words, such as ["New", "York"]')
    return None if value is None else [as_text(word, "token") for word in value]


def joined(words: Sequence[str]) -> str:
    """Return the text that was divided into these words, as far as they tell it."""
    gaps = ("" if UNSPACED.match(left[-1:]) and UNSPACED.match(right) else " " for left, right in pairwise(words))
    return "".join(gap + word for gap, word in zip(["", *gaps], words, strict=False))


def bounds_of(words: Sequence[str], text: str) -> Bounds | None:
    """Return where the words lie in the text, or None if it holds anything else between them than white space."""
    bounds, end = [], 0
    for word in (word.strip() for word in words):
        start = text.find(word, end)
        if start < 0 or text[end:start].strip():
            return None
        bounds.append((start, end := start + len(word)))
    return None if text[end:].strip() else bounds


def fitted(tokens: Sequence[Token], bounds: Bounds, stand_in: int) -> list[Token]:
    """Number the tokens by the given words, and let them cover each word, even one of which they have left nothing."""
    bounds = [(start, end) for start, end in bounds if start < end]
    starts, result = [start for start, _ in bounds], list[Token]()
    by_word: list[list[Token]] = [[] for _ in bounds]
    for token in tokens if bounds else ():
        by_word[max(bisect_right(starts, token.start) - 1, 0)].append(token)
    reached = 0
    for word, ((start, end), own) in enumerate(zip(bounds, by_word, strict=True)):
        filled = [place for place, token in enumerate(own) if token.start < token.end]
        if filled:
            own[filled[0]] = own[filled[0]]._replace(start=max(start, min(reached, own[filled[0]].start)))
            own[filled[-1]] = own[filled[-1]]._replace(end=max(end, own[filled[-1]].end))
        elif reached <= start:
            own.insert(0, Token(stand_in, start, end, word))
        result += (token._replace(word=word) for token in own)
        reached = max([reached, *(token.end for token in own)])
    return result


def words_of(text: str, tokens: Sequence[Token], by: str) -> list[list[int]]:
    """Return each word's first token, start and end.

    `by` says what divides words: each `token`, the tokens' `number` of their word, or the `letters` of the text.
    """
    words: list[list[int]] = []
    for place, token in enumerate(tokens):
        if token.start == token.end:
            continue
        if words and _continues(text, token, tokens[words[-1][0]], words[-1][2], by):
            words[-1][2] = max(words[-1][2], token.end)
        else:
            words.append([place, token.start, token.end])
    return words


def _continues(text: str, token: Token, first: Token, end: int, by: str) -> bool:
    if token.start < end:  # Several bytes of one character.
        return True
    if by == "number":
        return token.word == first.word
    if token.start > end:
        return False
    is_accent = unicodedata.category(text[end]).startswith("M")
    return is_accent or (by == "letters" and _is_in_word(text, end - 1) and _is_in_word(text, end))


def _is_in_word(text: str, place: int) -> bool:
    if (character := text[place]) in ".,":  # As in 5.975,74.
        return text[place - 1 : place].isdigit() and text[place + 1 : place + 2].isdigit()
    is_letter = unicodedata.category(character)[0] in "LMN" or character in "\u00ad\u200c\u200d"
    return is_letter and not UNSPACED.match(character)
