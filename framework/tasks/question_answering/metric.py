"""The scores of SQuAD's official script."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from framework.contracts import Sample
from framework.tasks.common.unspaced import UNSPACED

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class SQuAD:
    """Scores each answer against the best of its true answers as SQuAD 2.0's script does, and gives a mean from 0 to 1.

    Letter case, ASCII's punctuation and the words a, an and the do not count. An empty answer is right only for a
    question that has none.

    Args:
        kind: Whether it gives the F1 of the answer's words, or the share of exact matches.
        by_character: Whether each character of Chinese, Japanese, Thai, Lao, Khmer or Burmese counts as a word, and no
            punctuation counts. By default that holds for a passage in such a language. The official script never does
            so.
    """

    output_key, target_key = "answer", "row"
    higher_is_better = True

    def __init__(self, kind: Literal["f1", "exact_match"] = "f1", by_character: bool | None = None) -> None:
        self._kind, self._by_character = kind, by_character
        self.reset()

    def reset(self) -> None:
        self._scores: list[float] = []

    def update(self, answers: Sequence[str], rows: Sequence[Sample]) -> None:
        for answer, row in zip(answers, rows, strict=True):
            by_character = is_unspaced(row["context"]) if self._by_character is None else self._by_character
            self._scores.append(scores_of(answer, [own["text"] for own in row["answers"]], by_character)[self._kind])

    def state(self) -> list[float]:
        return self._scores

    def merge(self, state: list[float]) -> None:
        self._scores += state

    def compute(self) -> float:
        return fmean(self._scores)


def is_unspaced(text: str) -> bool:
    """A few Chinese names leave an English passage English."""
    return len(UNSPACED.findall(text)) > len(text.split())


def scores_of(answer: str, true_answers: Sequence[str], by_character: bool) -> dict[str, float]:
    ours = _words(answer, by_character)
    wanted = [words for own in true_answers if (words := _words(own, by_character))] or [[]]
    return {"f1": max(_f1(ours, words) for words in wanted), "exact_match": float(ours in wanted)}


def _words(text: str, by_character: bool) -> list[str]:
    text = text.lower().translate(_PUNCTUATION)
    if by_character:
        text = UNSPACED.sub(r" \g<0> ", "".join(own for own in text if not unicodedata.category(own).startswith("P")))
    return _ARTICLES.sub(" ", text).split()


def _f1(ours: list[str], theirs: list[str]) -> float:
    if not ours or not theirs:
        return float(ours == theirs)
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))
