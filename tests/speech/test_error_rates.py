import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.metrics import CER, WER
from framework.tasks.speech.metrics import normalized

WORDS = st.sampled_from(["a", "an", "and", "band", "né", "北京", "it's"])
TEXTS, REFERENCES = (st.lists(WORDS, min_size=least, max_size=9).map(" ".join) for least in (0, 1))


@given(st.lists(st.tuples(TEXTS, REFERENCES), min_size=1, max_size=6), st.integers(0, 6))
def test_the_rates_equal_jiwers_however_the_split_is_divided(pairs, cut):
    texts, references = map(list, zip(*pairs, strict=True))
    for kind, peer in ((WER, jiwer.wer), (CER, jiwer.cer)):
        first, second = kind(), kind()
        first.update([f" {text.upper()}!" for text in texts[:cut]], [[own] for own in references[:cut]])
        second.update(texts[cut:], references[cut:])
        first.merge(second.state())
        assert first.compute() == pytest.approx(peer(references, texts), abs=1e-12)


def test_the_normalisation_drops_case_and_punctuation_and_keeps_what_is_spoken():
    assert normalized("“It\u2019s A-M-Y,” said 'Zoe\u0308': 5% & more…") == "it's a m y said zoë 5% & more"
    assert normalized("नमस्ते दुनिया।") == "नमस्ते दुनिया"  # Its vowels are combining marks.
    (exact := WER(normalize=False)).update(["Go on."], ["go on."])
    assert exact.compute() == 0.5
