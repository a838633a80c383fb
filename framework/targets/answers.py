"""Answers to visual questions, scored as the VQA challenge scores them (GT-Vision-Lab/VQA, vqaEval.py, a013f00)."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = {"none": "0"} | {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}
_ARTICLES = ("a", "an", "the")
# The challenge restores one missing apostrophe in these, and in no others.
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
_RESTORED = {
    word[:place] + word[place + 1 :]: word
    for word in _CONTRACTIONS.split()
    for place, letter in enumerate(word)
    if letter == "'"
}


def _tidy(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@functools.lru_cache(maxsize=2**16)
def normalise(answer: str) -> str:
    """Lower case, digits for number words, and no articles or punctuation."""
    answer = _tidy(answer)
    has_thousands = re.search(r"\d,\d", answer)
    replacements = {
        ord(mark): "" if has_thousands or f"{mark} " in answer or f" {mark}" in answer else " " for mark in _PUNCTUATION
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(replacements)).lower().split()
    return " ".join(_RESTORED.get(word, _NUMBERS.get(word, word)) for word in words if word not in _ARTICLES)


def credit(matches: int, people: int) -> float:
    """min(1, matches / 3), averaged over each way of leaving one person out."""
    return (matches * min(1, (matches - 1) / 3) + (people - matches) * min(1, matches / 3)) / people


def choose_answers(counts: Mapping[str, int], most: int) -> list[str]:
    """The most frequent answers. Of those that count as one, the commonest spelling stands for all."""
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for answer in sorted(counts, key=lambda answer: (-counts[answer], answer)):
        totals[normalise(answer)] += counts[answer]
        spellings.setdefault(normalise(answer), _tidy(answer))
    return sorted(spellings[form] for form in sorted(totals, key=lambda form: (-totals[form], form))[:most])


class SoftTargets:
    """For each of `answers`, the accuracy that the challenge would give it."""

    def __init__(self, answers: Sequence[str]) -> None:
        self._answers = [_tidy(answer) for answer in answers]
        self._numbers: dict[str, list[int]] = {}
        for number, answer in enumerate(answers):
            self._numbers.setdefault(normalise(answer), []).append(number)

    def __call__(self, given: Sequence[str]) -> Tensor:
        targets = torch.zeros(len(self._answers))
        spellings = set(map(_tidy, given))
        for form, matches in Counter(map(normalise, given)).items():
            for number in self._numbers.get(form, ()):
                # Where all people wrote the same, the challenge normalises nothing.
                if len(spellings) > 1 or self._answers[number] in spellings:
                    # With fewer than four people nobody could score 1, so there it is their share that counts.
                    targets[number] = credit(matches, len(given)) if len(given) > 3 else matches / len(given)
        return targets
