"""Metrics of generated text, each against one reference or several."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

from framework.data.processors.tokenizers import split_words
from framework.errors import SettingError
from framework.targets.answers import SoftTargets
from framework.tasks.language.metrics.cider import cider
from framework.utils.imports import optional, require


class TextMetric:
    higher_is_better = True
    output_key, target_key = "text", "references"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._texts: list[str] = []
        self._references: list[list[str]] = []

    def update(self, texts: Sequence[str], references: Sequence[str | Sequence[str]]) -> None:
        if len(texts) != len(references):
            raise ValueError(f"it got {len(texts)} texts, and references for {len(references)}. Give a list a sample.")
        self._texts += texts
        self._references += [[own] if isinstance(own, str) else list(own) for own in references]

    def _pairs(self) -> Iterator[tuple[str, list[str]]]:
        return zip(self._texts, self._references, strict=True)


class BLEU(TextMetric):
    """Gives sacreBLEU's score of the whole split, from 0 to 100.

    Args:
        lowercase: Whether letter case is ignored.
        tokenize: How sacreBLEU splits a text into words.
    """

    def __init__(self, lowercase: bool = False, tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a") -> None:
        super().__init__()
        self._options = {"lowercase": lowercase, "tokenize": tokenize, "force": True}

    @staticmethod
    def check_arguments() -> None:
        require("sacrebleu")

    def compute(self) -> float:
        columns = range(max(map(len, self._references)))
        streams = [[own[number] if number < len(own) else None for own in self._references] for number in columns]
        return float(optional("sacrebleu").BLEU(**self._options).corpus_score(self._texts, streams).score)


class ROUGE(TextMetric):
    """The mean F1 of ROUGE-1, -2 and -L, each against a sample's best reference, from 0 to 1. No word is stemmed."""

    def compute(self) -> dict[str, float]:
        from torchmetrics.functional.text.rouge import rouge_score

        def score(kind: str) -> float:
            options: dict[str, Any] = {"normalizer": str, "tokenizer": _words, "rouge_keys": f"rouge{kind}"}
            return float(rouge_score(self._texts, self._references, **options)[f"rouge{kind}_fmeasure"])

        return {kind: score(kind) for kind in ("1", "2", "L")}


class CIDEr(TextMetric):
    """CIDEr-D, as COCO's captions are scored, on words in lower case with no punctuation."""

    def compute(self) -> float:
        return cider([(_words(text), list(map(_words, references))) for text, references in self._pairs()])


class ExactMatch(TextMetric):
    """Gives the share of generated texts that equal a reference.

    Args:
        ignore_case: Whether letter case is ignored.
        pattern: A regular expression. If it is set, only its last match in each text is compared.
    """

    def __init__(self, ignore_case: bool = False, pattern: str | None = None) -> None:
        super().__init__()
        try:
            self._ignore_case, self._pattern = ignore_case, pattern and re.compile(pattern)
        except re.error as error:
            raise ValueError(f"pattern is no regular expression: {error}.") from None

    def compute(self) -> float:
        wanted = [set(map(self._answer, own)) - {None} for own in self._references]
        if not any(wanted):
            raise SettingError("metrics", "the pattern of ExactMatch is found in no reference. Check it.")
        return fmean(self._answer(text) in own for text, own in zip(self._texts, wanted, strict=True))

    def _answer(self, text: str) -> str | None:
        if self._pattern:
            if not (matches := list(self._pattern.finditer(text))):
                return None
            text = matches[-1][min(1, self._pattern.groups)] or ""
        return text.strip().casefold() if self._ignore_case else text.strip()


class AnswerAccuracy(TextMetric):
    """The official VQA accuracy of a generated answer, with each reference as one person's."""

    def compute(self) -> float:
        return fmean(float(SoftTargets([text])(references)) for text, references in self._pairs())


def _words(text: str) -> list[str]:
    return [word for word in split_words(text) if any(map(str.isalnum, word))]
