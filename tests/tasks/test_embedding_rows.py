"""The files of task=embedding: what their columns mean, what is refused, and what is held out."""

import math
from pathlib import Path

import pytest

import framework
from tests.support import text_pairs
from tests.support.multimodal import write_csv, write_json_lines
from tests.support.runs import json_lines


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return text_pairs.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def load(encoder):
    def samples(file, splits=("train",), **arguments):
        arguments = {"val_fraction": 0, "test_fraction": 0, "model_needs": {"text": {"tokenizer": encoder}}} | arguments
        builder = framework.data.TextPairs(train=file, data_dir="data", **arguments)
        builder.prepare_data()
        return [[own.read(index) for index in range(len(own))] for own in map(builder.load, splits)]

    return samples


def pair(text, text_pair, negatives=(), score=None, prompt_name="query"):
    return {
        "text": text,
        "prompt_name": prompt_name,
        "text_pair": text_pair,
        "negatives": list(negatives),
        "score": score,
    }


SCORED = [pair("a", "b", score=2.5, prompt_name=None), pair("c", "d", score=1, prompt_name=None)]


@pytest.mark.parametrize(
    ("name", "content", "arguments", "expected"),
    [
        ("a.csv", "answer,query\nb,a", {}, [pair("a", "b")]),  # The names count, and not their order.
        ("a.csv", "Question,Context,Answer\r\n\r\na,b,c\r\n,,\r\n", {}, [pair("a", "b")]),
        ("a.csv", "anchor,positive,negative_1,negative_2,score\na,[1] b,,c,3", {}, [pair("a", "[1] b", "c")]),
        ("a.csv", "query,passage,negatives\na,b,\"['c', 'd', 'e']\"", {"max_negatives": 2}, [pair("a", "b", "cd")]),
        ("a.tsv", "sent0\tsent1\thard_neg\na\tb\tc", {}, [pair("a", "b", "c", prompt_name=None)]),
        ("a.jsonl", '{"query": "a", "pos": ["b", "c"], "neg": ["d"], "id": 7}', {}, [pair("a", p, "d") for p in "bc"]),
        (
            "a.jsonl",
            '{"query": "a", "pos": "b"}\n{"query": "c", "pos": "d", "neg": "e"}',
            {},
            [pair(*"ab"), pair(*"cde")],
        ),
        ("a.csv", "Results\nSentence 1;Sentence 2;Score\na;b;2,5\nc;d;1", {}, SCORED),
        ("a.csv", "text_a,text_b,label\na,b,2.5\nc,d,True", {}, SCORED),
        ("a.csv", "x,y,z\na,b,2.5\nc,d,1", {"columns": {"text": "x", "text_pair": "y", "score": "z"}}, SCORED),
        ("a.csv", "s1,s2,year,score\na,b,2020,1", {"columns": {"score": None}}, [pair("a", "b", prompt_name=None)]),
        ("a.csv", "query,doc,neg\na,b,c", {"columns": {"negatives": None}}, [pair("a", "b")]),
    ],
)
def test_the_columns_say_what_a_row_is(load, name, content, arguments, expected):
    Path(name).write_bytes(content.encode())
    assert load(name, **arguments) == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("english,german\na,b", r"a.csv:2: none of english, german is a usual name.*dataset.columns.text=YOURS"),
        ("text,label\na,1", r"no second one of a usual name.*dataset.columns.text_pair=YOURS"),
        ("query,passage,is_relevant\na,b,1", r'dataset.columns.score="is_relevant"'),
        ("sentence1,sentence2,mean\na,b,1", r'dataset.columns.score="mean".*dataset.columns.score=null'),
        ("sentence1,sentence2,label\na,b,0\nc,d,1\ne,f,2", r"may be classes, as in NLI.*dataset.columns.score=label"),
        ("sentence1,sentence2,score\na,b,1\nc,d,1", r"every training pair has the score 1.*dataset.columns.score=null"),
        (
            'sentence1,sentence2,score\na, ,1\nc,d,\ne,f,high\ng,h,nan\ni,j,"1,200"\nk,l,3',
            r"(?s)5 problems.*:2: its 'sentence2' is empty.*:3: .*no number.*:4: .*'high'.*:5: .*:6: .*comma of 1,200",
        ),
    ],
)
def test_unclear_or_bad_rows_are_refused(load, content, expected):
    Path("a.csv").write_text(content)
    with pytest.raises(framework.LockstepError, match=expected):
        load("a.csv")


def test_rows_that_share_a_text_stay_in_one_split(load):
    chains = [(f"{group} {link}", f"{group}  {link + 1}") for link in range(4) for group in range(60)]
    write_csv("a.csv", [{"sentence1": a, "sentence2": b, "score": n % 5} for n, (a, b) in enumerate(chains)])
    splits = load("a.csv", ("train", "val", "test"), val_fraction=0.1, test_fraction=0.1)
    assert [len(split) for split in splits] == [192, 24, 24]
    assert sum(len({sample["text"].split()[0] for sample in split}) for split in splits) == 60


def test_judged_passages_that_chain_their_queries_are_divided_by_query(load):
    rows = [{"query": f"q{n // 5}", "passage": f"p{n % 7}", "relevance": n % 2} for n in range(250)]
    write_csv("a.csv", rows)
    splits = load("a.csv", ("train", "val", "test"), val_fraction=0.1, test_fraction=0.1)
    assert [len({sample["text"] for sample in split}) for split in splits] == [40, 5, 5]


def test_a_chained_pair_in_both_orders_stays_in_one_split(load):
    pairs = [(f"t{n}", f"t{n + 1}")[::way] for n in range(100) for way in (1, -1)]
    write_csv("a.csv", [{"anchor": one, "positive": two} for one, two in pairs])
    splits = load("a.csv", ("train", "val"), val_fraction=0.1)
    assert sum(len({frozenset((own["text"], own["text_pair"])) for own in split}) for split in splits) == 100


@pytest.mark.parametrize("withheld", [{}, {"score": ""}, {"score": -1}])
def test_a_test_file_without_its_scores_is_predicted_and_not_scored(encoder, withheld):
    write_csv("a.csv", text_pairs.scored(20))
    write_csv("b.csv", [{"sentence1": text, "sentence2": "cat"} | withheld for text in text_pairs.sentences(3)])
    words = [f"model.name={encoder}", "dataset.train=a.csv", "dataset.test=b.csv", "training.max_updates=1"]
    result = framework.train(None, ["task=embedding", *words, "env.save_dir=run", "loggers=null"])
    assert "loss" not in result.get("test", {})
    framework.train("run/config.yaml", ["run_type=predict"])
    (file,) = Path("run").rglob("*test*.jsonl")
    assert [list(row) for row in json_lines(file)] == [["id", "similarity", "embedding"]] * 3


def test_few_answers_for_many_queries_train_and_leave_queries_to_validate_on(load, encoder):
    """A sampler that keeps duplicates apart would never fill a batch from these rows."""
    texts = text_pairs.sentences(122)
    write_json_lines("a.jsonl", [{"query": text, "answer": texts[n % 2]} for n, text in enumerate(texts[2:])])
    train, val = load("a.jsonl", ("train", "val"), val_fraction=0.1)
    assert (len(train), len(val)) == (108, 12)
    words = [f"model.name={encoder}", "dataset.train=a.jsonl", "training.max_epochs=1", "loggers=null"]
    result = framework.train(None, ["task=embedding", *words])["val"]
    assert math.isfinite(result["loss"])
    assert result["recall/at_5"] == 1
