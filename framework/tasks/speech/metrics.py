"""The rates of wrong words and characters, and the normalisation that comes before them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from framework.data.formats.cells import visible
from framework.utils.imports import optional, require

_SPOKEN = "%&@#'"  # Unicode calls these punctuation, and they stand for words or belong to one.
_OUTER_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")


def without_punctuation(text: str, kept: Collection[str] = ()) -> str:
    """Punctuation becomes a space, unless it is in `kept`. Combining marks stay, since many scripts write vowels so."""

    def is_kept(character: str) -> bool:
        return character in kept or character in _SPOKEN or not unicodedata.category(character).startswith("P")

    text = "".join(own if is_kept(own) else " " for own in visible(text).replace("\u2019", "'"))
    return " ".join(_OUTER_APOSTROPHE.sub(" ", text).split())


def normalized(text: str) -> str:
    return without_punctuation(text).lower()


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Count the fewest insertions, deletions and substitutions that turn one sequence into the other."""
    return int(optional("rapidfuzz").distance.Levenshtein.distance(first, second))


class _ErrorRate:
    higher_is_better = False
    output_key, target_key = "text", "references"

    def __init__(self, normalize: bool = True) -> None:
        self._normalize = normalize
        self.reset()

    @staticmethod
    def check_arguments() -> None:
        require("rapidfuzz")

    def reset(self) -> None:
        self._errors = self._length = 0

    def update(self, texts: Sequence[str], references: Sequence[str | Sequence[str]]) -> None:
        for text, own in zip(texts, references, strict=True):
            pair = (text, own if isinstance(own, str) else own[0])
            heard, said = (self._units(normalized(one) if self._normalize else one) for one in pair)
            self.merge((edit_distance(heard, said), len(said)))

    def state(self) -> Any:
        return self._errors, self._length

    def merge(self, state: Any) -> None:
        self._errors, self._length = self._errors + state[0], self._length + state[1]

    def compute(self) -> float:
        return self._errors / max(1, self._length)

    def _units(self, text: str) -> Sequence[str]:
        raise NotImplementedError


class WER(_ErrorRate):
    """Gives the word error rate of the whole split: its wrong, missing and added words over its true words.

    Args:
        normalize: Whether letter case and punctuation are ignored.
    """

    def _units(self, text: str) -> Sequence[str]:
        return text.split()


class CER(_ErrorRate):
    """Gives the character error rate of the whole split. A space between two words counts as a character.

    Args:
        normalize: Whether letter case and punctuation are ignored.
    """

    def _units(self, text: str) -> Sequence[str]:
        return " ".join(text.split())
