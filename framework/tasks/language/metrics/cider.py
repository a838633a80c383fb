"""CIDEr-D (Vedantam et al., 2015): the clipped cosine of TF-IDF vectors of n-grams, with a penalty on length."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Words = Sequence[str]

_LONGEST, _SIGMA, _SCALE = 4, 6.0, 10.0


def cider(samples: Sequence[tuple[Words, Sequence[Words]]]) -> float:
    """Score (text, references) pairs. An n-gram weighs less the more samples have it in a reference."""
    return _SCALE * fmean(_of_size(samples, size) for size in range(1, _LONGEST + 1))


def _of_size(samples: Sequence[tuple[Words, Sequence[Words]]], size: int) -> float:
    frequency = Counter(gram for _, own in samples for gram in set().union(*(_grams(words, size) for words in own)))

    def vector(words: Words) -> dict[tuple[str, ...], float]:
        counts = _grams(words, size).items()
        return {gram: count * math.log(len(samples) / max(1, frequency[gram])) for gram, count in counts}

    def similarity(text: Words, reference: Words) -> float:
        ours, theirs = vector(text), vector(reference)
        overlap = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        return overlap / norms * math.exp(-((len(text) - len(reference)) ** 2) / (2 * _SIGMA**2)) if norms else 0.0

    return fmean(fmean(similarity(text, reference) for reference in own) for text, own in samples)


def _grams(words: Words, size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))
