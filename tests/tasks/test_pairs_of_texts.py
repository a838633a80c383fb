"""Pairs of texts in the shapes of well-known sets, and beside transformers."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchmetrics.functional as reference
import transformers

import framework
from framework.cli import lockstep
from tests.support import subwords
from tests.support.multimodal import prepared, write_csv, write_json_lines
from tests.support.runs import json_lines

TEXT = {"model_needs": {"text": {}}, "val_fraction": 0, "test_fraction": 0}
TASK = ["task=text_classification", "model.name=reranker", "loggers=null"]
NLI = ("entailment", "neutral", "contradiction")
LONG = [("is an answer in it " * 3, "no it is not in here " * 9), ("where is it " * 20, "here " * 50), ("why", "so")]


def save_reranker(labels=1):
    tokenizer = subwords.tokenizer("wordpiece")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_labels=labels, max_position_embeddings=160, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    network = transformers.BertForSequenceClassification(config).eval()
    for part in (tokenizer, network):
        part.save_pretrained("reranker")
    return network, tokenizer


def write_tsv(path, header, rows):
    """GLUE joins its cells with tabs, and quotes nothing."""
    Path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


@pytest.mark.parametrize(
    "header",
    [
        "\ufeffQuality,#1 ID,#1 String,#2 String",
        "is_duplicate,qid1,question1,question2",
        "gold_label,label1,sentence1,sentence2",
        "answer,title,question,passage",
        "label,question_id,query,text",
        "relevance,filename,Query,Document",
        "label,uid,context,hypothesis",
    ],
)
def test_the_columns_of_well_known_sets_are_found_and_stray_quotes_stay(header):
    rows = [(n % 2, "same", f'"No, {n} he said.', f'It is 5" long, "so" {n}') for n in range(40)]
    write_tsv("rows.tsv", header, rows)
    builder = prepared(train="rows.tsv", model_needs={"text": {}})
    items = list(builder.load("train"))
    assert len(items) == 32
    assert [(own["targets"], "same", own["text"], own["text_pair"]) for own in items] == [
        rows[own["id"]] for own in items
    ]


def test_a_second_text_is_never_dropped_in_silence(caplog):
    def read(second):
        rows = [{"question": f"is it {n}", second: f"it is said to be {n}", "label": n % 2} for n in range(9)]
        write_json_lines("rows.jsonl", rows)
        return prepared(train="rows.jsonl", **TEXT)

    with pytest.raises(framework.DataError, match=r"dataset\.columns\.text_pair(?s:.*)'question', 'answer'"):
        read("answer")
    read("notes")
    assert "'notes' of rows.jsonl holds text too" in caplog.text


@pytest.mark.parametrize(
    ("classes", "mark", "file"), [(NLI, "-", "jsonl"), (range(3), -1, "csv"), (range(3), -1, "parquet")]
)
def test_pairs_on_which_annotators_disagreed_are_left_out_and_counted(classes, mark, file):
    def write(name, labels):
        rows = [{"premise": f"{name} {n}", "hypothesis": "so", "label": label} for n, label in enumerate(labels)]
        if file == "parquet":
            about = json.dumps({"info": {"features": {"label": {"names": NLI}}}})
            pq.write_table(pa.Table.from_pylist(rows, metadata={"huggingface": about}), f"{name}.{file}")
        else:
            (write_csv if file == "csv" else write_json_lines)(f"{name}.{file}", rows)
        return f"{name}.{file}"

    files = {"train": [*classes] * 3 + [mark], "val": [mark, *classes], "test": [mark] * 2}
    builder = prepared(**{name: write(name, labels) for name, labels in files.items()}, **TEXT)
    assert [len(builder.load(name)) for name in files] == [9, 3, 2]
    assert builder.info()["num_classes"] == 3
    assert "targets" not in builder.load("test")[0]
    shares = [own.get("unlabelled_share") for own in builder.split_shares().values()]
    assert shares == [pytest.approx(0.1), 0.25, None]
    builder.run_type = "predict"
    assert [item["targets"] < 0 for item in builder.load("val")] == [True, False, False, False]


def test_minus_one_stays_a_class_beside_0_and_1_and_scores_become_none():
    def classes(column, labels):
        write_csv("rows.csv", [{"sentence1": n, "sentence2": "b", column: own} for n, own in enumerate(labels)])
        return prepared(train="rows.csv", **TEXT).info()["classes"]

    assert classes("label", [0, 1] * 9 + [-1]) == ["-1", "0", "1"]
    for column, labels in (("score", range(6)), ("label", (0, 2.5, 5))):
        with pytest.raises(framework.DataError, match="objective=regression"):
            classes(column, [*labels] * 9)


def test_a_pair_in_both_orders_stays_in_one_split():
    pairs = [(f"a {n}", f"b {n}")[::way] for n in range(30) for way in (1, -1)]
    write_csv("rows.csv", [{"text1": one, "text2": two, "label": n % 2} for n, (one, two) in enumerate(pairs)])
    builder = prepared(train="rows.csv", model_needs={"text": {}})
    assert [len({own["id"] // 2 for own in builder.load(name)}) for name in ("train", "val", "test")] == [24, 3, 3]


def test_pairs_in_both_orders_that_chain_all_rows_still_leave_some_to_hold_out():
    pairs = [(f"a {n}", f"a {n + 1}")[::way] for n in range(30) for way in (1, -1)]
    write_csv("rows.csv", [{"text1": one, "text2": two, "label": n % 2} for n, (one, two) in enumerate(pairs)])
    builder = prepared(train="rows.csv", model_needs={"text": {}})
    assert [len({own["id"] // 2 for own in builder.load(name)}) for name in ("train", "val", "test")] == [24, 3, 3]


def test_a_total_is_no_pair_and_withheld_scores_are_no_targets():
    save_reranker()
    rows = [{"sentence1": f"it is {n}", "sentence2": "so", "score": n % 5} for n in range(20)]
    write_csv("total.csv", [*rows, {"sentence1": "Total", "sentence2": "", "score": 40}])
    write_csv("rows.csv", rows)
    write_csv("test.csv", [{"sentence1": "why", "sentence2": "so", "score": -1}])
    words = [*TASK, "objective=regression", "training.max_updates=1", "dataset.test=test.csv"]
    with pytest.raises(framework.DataError, match=r"total\.csv:22: it looks like a row of totals"):
        framework.train(None, [*words, "dataset.train=total.csv"])
    assert "rmse" not in framework.train(None, [*words, "dataset.train=rows.csv"]).get("test", {})


def test_a_reranker_gives_the_scores_of_transformers_and_keeps_them_as_two_classes():
    network, tokenizer = save_reranker()
    inputs = tokenizer(LONG, truncation=True, max_length=160, padding=True, return_tensors="pt")
    expected = network(**inputs).logits.flatten().tolist()
    rows = [{"query": query, "passage": passage} for query, passage in LONG]
    write_json_lines("new.jsonl", rows)
    write_json_lines("judged.jsonl", [row | {"label": number % 2} for number, row in enumerate(rows)])
    for name, outputs in (("new", 1), ("judged", 2)):
        words = ["run_type=predict", "dataset.train=null", f"dataset.test={name}.jsonl"]
        result = framework.train(None, [*TASK, *words])
        scores = np.array([row["scores"] for row in json_lines(next(Path(result.save_dir).rglob("test.jsonl")))])
        assert scores[:, -1] == pytest.approx(expected, abs=1e-4)
        assert scores[:, :-1].tolist() == [[0] * (outputs - 1)] * 3


def test_a_regression_on_pairs_reports_correlations_and_is_exported_with_its_scale(capsys):
    save_reranker(labels=2)
    rows = [{"sentence1": f"it is {n}", "sentence2": "an " * (n % 11), "score": n % 11 / 2} for n in range(80)]
    write_csv("rows.csv", rows)
    words = ["objective=regression", "dataset.train=rows.csv", "metrics=[pearson,spearman]"]
    words += ["training.early_stop.metric=spearman"]
    result = framework.train(None, [*TASK, *words, "training.max_epochs=1", "env.save_dir=run"])
    assert lockstep.main(["report", "run", "--split", "test"]) == 0
    assert "second text" in Path("run/report.html").read_text()
    predicted = json_lines("run/predictions/test.jsonl")
    sides = [torch.tensor([row[name] for row in predicted]) for name in ("prediction", "target")]
    assert result["test"]["pearson"] == pytest.approx(float(reference.pearson_corrcoef(*sides)), abs=1e-4)
    assert result["test"]["spearman"] == pytest.approx(float(reference.spearman_corrcoef(*sides)), abs=1e-4)
    write_csv("new.csv", [{"Premise": first, "Hypothesis": second} for first, second in LONG])
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--file", "new.csv"]) == 0
    ours = [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "exported"]) == 0
    pipeline = transformers.pipeline("text-classification", "exported", device="cpu")
    theirs = pipeline([{"text": first, "text_pair": second} for first, second in LONG], truncation=True)
    assert [row["score"] for row in theirs] == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize("kind", subwords.KINDS)
@pytest.mark.parametrize(
    ("pair", "side"),
    [
        (("in " * 60, "on"), "right"),  # https://github.com/castorini/anserini/pull/3037
        (("in " * 60, "on " * 70), "right"),  # https://github.com/huggingface/sentence-transformers/issues/574
        (("is it in", "an " * 60 + "the end"), "left"),  # https://github.com/vllm-project/vllm/pull/47772
    ],
)
def test_a_long_pair_is_cut_as_its_tokenizer_cuts_it(kind, pair, side):
    theirs = subwords.tokenizer(kind)
    theirs.model_max_length, theirs.truncation_side = 32, side
    theirs.save_pretrained("saved")
    config = Path("saved/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"truncation_side": side}))
    (ours := framework.data.TextProcessor("saved")).take_pairs()
    item, expected = ours(pair), theirs(*pair, truncation=True)
    assert {name: item[name].tolist() for name in item if name.endswith("_ids")} == {
        name: expected[name] for name in expected if name.endswith("_ids")
    }
