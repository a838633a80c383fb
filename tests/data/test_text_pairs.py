"""Rows with two texts, and texts that are longer than a model reads."""

import json

import pytest
import tokenizers
import transformers
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support.multimodal import WORDS, prepared, write_json_lines

TEXT = {"model_needs": {"text": {}, "label": {}}, "val_fraction": 0, "test_fraction": 0}
CLASSIFY = ["dataset=annotations", "dataset.train=rows.jsonl", "model=text_only", *WORDS, "loggers=null"]


def write_pairs(first, second):
    rows = [{first: f"is it {n // 2}", second: ("it is not", "so it is")[n % 2], "label": n % 2} for n in range(40)]
    write_json_lines("rows.jsonl", rows)


def test_a_label_that_only_the_second_text_tells_is_learnt_and_predicted(capsys):
    write_pairs("premise", "hypothesis")
    result = framework.train(None, [*CLASSIFY, "optimizer.lr=0.03", "training.max_updates=30", "env.save_dir=run"])
    assert result["test"]["accuracy"] == 1
    model, pair = framework.load_model("run"), {"text": "is it 3", "text_pair": "so it is"}
    assert [model.predict(**own)["prediction"] for own in (pair, pair | {"text_pair": "it is not"})] == [1, 0]
    with pytest.raises(framework.ConfigError, match="both text and text_pair"):
        model.predict(text="is it 3")
    with TestClient(create_app(model, 4, Limits(), {}), base_url="http://127.0.0.1") as client:
        assert client.post("/predict", json=pair).json()["scores"] == pytest.approx(model.predict(**pair)["scores"])
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--text", pair["text"], "--text", pair["text_pair"]]) == 0
    assert json.loads(capsys.readouterr().out)["prediction"] == 1
    assert lockstep.main(["infer", "run", "--text", pair["text"]]) == 2
    write_json_lines("single.jsonl", [{"text": "is it", "label": 0}])
    with pytest.raises(framework.DataError, match="one text a row"):
        framework.train("run", ["run_type=test", "dataset.test=single.jsonl"])


@pytest.mark.parametrize(
    "names", [("question", "sentence"), ("Sentence1", "Sentence2"), ("question", "passage"), ("text", "text_pair")]
)
def test_the_usual_names_are_a_pair(names):
    write_pairs(*names)
    item = prepared(train="rows.jsonl", **TEXT).load("train")[1]
    assert (item["text"], item["text_pair"]) == ("is it 0", "so it is")


def test_two_texts_in_no_known_order_are_refused_until_the_config_names_them():
    write_pairs("caption", "text")
    with pytest.raises(framework.DataError, match=r"dataset\.columns\.text_pair"):
        prepared(train="rows.jsonl", **TEXT)
    assert "text_pair" in prepared(train="rows.jsonl", columns={"text_pair": "caption"}, **TEXT).load("train")[0]
    assert "text_pair" not in prepared(train="rows.jsonl", columns={"text_pair": None}, **TEXT).load("train")[0]


def test_a_model_of_single_texts_is_not_evaluated_on_pairs():
    write_json_lines("rows.jsonl", [{"question": f"is it {n}", "label": n % 2} for n in range(20)])
    framework.train(None, [*CLASSIFY, "training.max_updates=1", "env.save_dir=run"])
    rows = [{"question": f"was it {n}", "label": n % 2} for n in range(20)]
    write_json_lines("single.jsonl", rows)
    write_json_lines("more.jsonl", [row | {"context": "is it 1 2 3"} for row in rows])
    single, more = (
        framework.train("run", ["run_type=test", f"dataset.test={name}.jsonl"])["test"] for name in ("single", "more")
    )
    assert more == single


def test_a_pair_is_encoded_as_transformers_encodes_it():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_input_names=names)
    theirs.save_pretrained("bert")
    ours = framework.data.TextProcessor("bert", max_length=12, buckets=None, pairs=True)
    pairs = [("a a", "b"), ("a " * 30, "b b b")]
    batch = ours.collate([ours(pair) for pair in pairs])
    expected = theirs(pairs, truncation=True, max_length=12, padding=True)
    assert [batch[name].tolist() for name in names[:2]] == [expected[name] for name in names[:2]]


def test_the_share_of_cut_texts_is_reported_and_over_a_quarter_is_refused():
    def shares(long, **arguments):
        write_json_lines("rows.jsonl", [{"text": "a " * (200 if n < long else 70), "label": n % 2} for n in range(20)])
        processor = framework.data.TextProcessor(**arguments)
        return prepared(train="rows.jsonl", text_processor=processor, **TEXT).split_shares()["train"]

    assert (shares(0), shares(5)) == ({}, {"cut_share": 0.25})
    with pytest.raises(framework.ConfigError, match=r"dataset\.text_processor\.max_length.*30%"):
        shares(6)
    assert (shares(6, max_length=128), shares(6, max_length=256)) == ({"cut_share": 0.3}, {})
