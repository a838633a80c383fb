"""Each metric of text beside its reference implementation."""

import numpy as np
import pytest

from framework import metrics
from tests.support.writers import WORDS


@pytest.fixture(scope="module")
def corpus():
    random, words = np.random.default_rng(0), [word for word in WORDS if word.isascii()][:6]

    def sentence():
        return " ".join(random.choice(words, random.integers(1, 14)))

    return [sentence() for _ in range(40)], [[sentence() for _ in range(1 + number % 5)] for number in range(40)]


def scored(metric, texts, references):
    for start in range(0, len(texts), 7):
        metric.update(texts[start : start + 7], references[start : start + 7])
    return metric.compute()


def test_cider_is_cocos(corpus):
    from pycocoevalcap.cider.cider import Cider

    texts, references = corpus
    expected, _ = Cider().compute_score(dict(enumerate(references)), {n: [text] for n, text in enumerate(texts)})
    assert scored(metrics.CIDEr(), [f"{text.title()}." for text in texts], references) == pytest.approx(
        expected, abs=1e-9
    )
    assert expected > 0.1


def test_rouge_is_googles(corpus):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    each = [scorer.score_multi(references, text) for text, references in zip(*corpus, strict=True)]
    expected = {kind: np.mean([own[f"rouge{kind}"].fmeasure for own in each]) for kind in "12L"}
    assert scored(metrics.ROUGE(), *corpus) == pytest.approx(expected, abs=1e-6)
    assert scored(metrics.ROUGE(), ["猫が寝る", ""], [["猫が寝る"], ["кот"]])["L"] == 0.5


def test_bleu_takes_any_number_of_references(corpus):
    import sacrebleu

    texts, references = corpus
    repeated = [[own[number % len(own)] for own in references] for number in range(5)]
    expected = sacrebleu.corpus_bleu(texts, repeated).score
    assert scored(metrics.BLEU(lowercase=True), [text.upper() for text in texts], references) == pytest.approx(expected)
    assert scored(metrics.BLEU(), [text.upper() for text in texts], references) == 0 < expected


def test_exact_match_and_vqa_accuracy():
    texts, references = (
        ["So #### 12", "#### 7", "13", " Yes"],
        [["4*3\n#### 12"], ["#### 8"], ["#### 13"], ["no", "yes"]],
    )
    assert scored(metrics.ExactMatch(pattern="#### (.*)"), texts, references) == 0.25
    assert scored(metrics.ExactMatch(ignore_case=True), texts, references) == 0.25
    assert scored(metrics.ExactMatch(), texts, references) == 0
    people = ["2"] * 2 + ["three"] * 7 + ["many"]
    assert scored(metrics.AnswerAccuracy(), ["Two.", "3", "four"], [people] * 3) == pytest.approx((0.6 + 1 + 0) / 3)
