"""Windows over a long text, beside those of transformers' tokenizers."""

import pickle

import pytest

from framework.data.processors.windows import WindowProcessor
from tests.support import subwords


@pytest.fixture(scope="module", params=subwords.KINDS)
def both(request, tmp_path_factory):
    theirs, folder = subwords.tokenizer(request.param), tmp_path_factory.mktemp("tokenizer")
    theirs.save_pretrained(folder)
    return WindowProcessor(str(folder), max_length=24, overlap=5, buckets=None), theirs


@pytest.mark.parametrize("first", [None, "Who?"])
def test_windows_are_the_tokenizers_and_each_token_is_central_in_one(both, first):
    ours, theirs = both
    for length in range(1, 70):
        text = ("Anna met Bert in Paris. " * 3)[:length]
        texts, cut = ([first, text], "only_second") if first else ([text], True)
        wanted = theirs(*texts, max_length=24, stride=5, truncation=cut, return_overflowing_tokens=True)
        batch = ours.collate([ours((first, text) if first else text), ours((first, "") if first else "")])
        for name in {"input_ids", "token_type_ids"} & wanted.keys() if first else ["input_ids"]:
            assert [row[mask].tolist() for row, mask in zip(batch[name], batch["text_mask"], strict=True)][
                :-1
            ] == wanted[name]
        assert batch["token_numbers"][batch["is_central"]].tolist() == list(range(len(ours.tokens(text))))
        assert batch["window_sample"].tolist() == [0] * len(wanted["input_ids"]) + [1]


def test_offsets_count_characters_of_the_text_itself(both):
    ours = pickle.loads(pickle.dumps(both[0]))
    text = " 😀 Rene\u0301  我住在北京\n[SEP] <pad>x"
    tokens = ours.tokens(text)
    covered = {place for token in tokens for place in range(token.start, token.end)}
    assert covered == {place for place, character in enumerate(text) if not character.isspace()}
    assert any(token.start == text.index("北") for token in tokens)
    assert both[1].convert_tokens_to_ids("[SEP]") not in [token.id for token in tokens if token.end - token.start > 2]
