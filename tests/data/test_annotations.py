"""A user's own files, as people save them."""

import gzip
import json
import pickle
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import framework
from framework.errors import DataError
from tests.support.multimodal import contents, paint, prepared, write_csv, write_json_lines

ROWS = [
    {"id": "00123", "image": "été/a.png", "text": 'Un café; "noir", svp', "label": "chaud"},
    {"id": "7", "image": "b.png", "text": "冷たい\n水", "label": "froid"},
    {"id": "1e5", "image": "b.png", "text": "", "label": "chaud"},
]
WHOLE = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture(autouse=True)
def _pictures(_in_empty_folder):
    for name, colour in (("été/a.png", "red"), ("b.png", "blue")):
        paint(Path(name), colour, np.random.default_rng(0))


def builder(train, **arguments):
    return prepared(train=str(train), image_processor=framework.data.ImageProcessor(2), **WHOLE | arguments)


def problems(train, **arguments):
    with pytest.raises(DataError) as caught:
        builder(train, **arguments)
    return str(caught.value)


def edited(edit, name="other.csv", **options):
    write_csv(name, ROWS, **{"lineterminator": "\n"} | options)
    Path(name).write_bytes(edit(Path(name).read_text()).encode())
    return name


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
VARIANTS = {
    "BOM and CRLF": lambda: edited(lambda text: "\ufeff" + text.replace("\n", "\r\n")),
    "semicolons": lambda: edited(str, delimiter=";"),
    "tabs": lambda: edited(str, "other.TSV", delimiter="\t"),
    "all quoted": lambda: edited(str, quoting=1),
    "blank lines": lambda: edited(lambda text: "\n" + text.replace("chaud\n", "chaud\n\n,,,\n") + "  \n"),
    "a title": lambda: edited(lambda text: "Drinks; 2026, text only,,\nsep=,\n\n" + text),
    "a header as typed": lambda: edited(lambda text: text.replace("id,image,text,label", "ID, File Name , Text,LABEL")),
    "spaces and trailing separators": lambda: edited(lambda text: text.replace(",chaud", ", chaud ,")),
    "backslashes": lambda: edited(lambda text: text.replace("été/", "été\\")),
    "accents as on macOS": lambda: edited(lambda text: text.replace("été", unicodedata.normalize("NFD", "été"))),
    "JSON lines": lambda: saved("other.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "JSON lines, gzipped": lambda: saved("other.jsonl.gz", gzip.compress(LINES.encode())),
    "JSON lines as .json": lambda: saved("other.json", LINES),
    "a JSON list": lambda: saved("other.json", json.dumps(ROWS, indent=1)),
    "a JSON object": lambda: saved("other.json", json.dumps({"version": 1, "data": ROWS})),
    "Parquet": lambda: parquet.write_table(pa.Table.from_pylist(ROWS), "other.parquet") or "other.parquet",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_files_samples(variant):
    write_csv("clean.csv", ROWS)
    clean, other = builder("clean.csv"), builder(VARIANTS[variant]())
    assert contents(other) == contents(clean)
    assert other.info() == clean.info()
    items = contents(clean)["train"]
    assert [(item["id"], item["text"], item["targets"]) for item in items] == [
        (row["id"], row["text"], target) for row, target in zip(ROWS, (0, 1, 0), strict=True)
    ]


def test_all_problems_come_in_one_report_with_file_and_line():
    Path("text.png").write_text("no picture")
    Path("train.csv").write_text(
        'id,image,text,label\n1,b.png,"two\nlines",cat\n2,gone.png,x,dog\n1,b.png,x,cat\n3,text.png,x,dog\n'
        "4,b.png,a comma, unquoted,dog\n5,b.png,x,\n6,,x,dog\n7,b.png,x,Cat\n"
    )
    Path("val.jsonl").write_text('{"id": 1, "image": "b.png", "text": "x", "label": "dgo"}\n{"id": 2\n[]\n')
    write_csv("test.csv", [{"id": 1, "picture": "b.png", "text": "x"}])
    report = problems("train.csv", val="val.jsonl", test="test.csv", model_needs={"image": {}, "text": {}})
    for line in [
        "the annotations have 11 problems",
        "train.csv:4: gone.png: No such file",
        "train.csv:5: '1' is also the id of line 2",
        "train.csv:6: text.png: its format is unknown",
        "train.csv:7: it has 5 cells, and the header has 4",
        "train.csv:8: other rows have one",
        "train.csv:9: its image is empty",
        "train.csv:10: 'Cat' is 'cat' elsewhere",
        "val.jsonl:1: 'dgo' is not a class. Did you mean 'dog'?",
        "val.jsonl:2: it is not JSON",
        "val.jsonl:3: it is not an object",
        "test.csv: no 'image' or 'img'",
    ]:
        assert line in report
    assert not list(Path("cache").rglob("*.arrow"))


def test_a_long_report_is_cut_and_saved_whole():
    write_csv("train.csv", [{"image": f"{number}.png", "label": 1} for number in range(300)])
    report = problems("train.csv")
    assert len(report.splitlines()) < 12
    assert "train.csv:301: 299.png" in Path(report.rpartition(" ")[2]).read_text()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), "is not UTF-8, near .*caf"),
        ("a.csv", "text,label\nx,1\n".encode("utf-16"), "is not UTF-8"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "a.csv:2: .*quote left open"),
        ("a.csv", "text,label\n", "none below its header"),
        ("a.csv", "", "none below its header"),
        ("a.csv", "text,text,label\na,b,1\n", "a.csv:1: the header has 'text' twice"),
        ("a.csv", "b.png,x,1\nb.png,y,0\n", "no 'text' or"),
        ("a.csv", "text\nx\n", "no 'label', 'labels' or 'answers'"),
        ("a.csv", "text,label,split\nx,1,fold 1\n", "a.csv:2: its split is 'fold 1'"),
        ("a.xlsx", "PK", "Spreadsheets that cannot be read"),
        ("a.numbers", "PK", "it is a spreadsheet"),
        ("a.doc", "PK", "its name must end in"),
        ("a.parquet", "PAR1", "Unreadable files"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Unreadable files"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: it is not JSON"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"label": 1}\n', "a.jsonl:2: it has no text"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}\n', "dataset.columns.labels"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "a.jsonl:1: .*half of a character"),
        ("a.json", '[{"text": "x", "label": 1},\n3]', "a.json, record 2: it is not an object"),
        ("a.json", '{"images": [], "annotations": []}', "COCO's layout"),
        ("a.json", '{"a": [], "b": [1]}', "must hold one list"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_cannot_be_used_names_the_cause(name, content, words):
    with pytest.raises(DataError, match=words):
        builder(saved(name, content), model_needs={"text": {}, "label": {}})


def test_labels_have_one_numbering_whatever_their_order_or_spelling():
    write_json_lines("train.jsonl", [{"text": "x", "label": label} for label in (10, 2.0, "1", 2)])
    write_csv("val.csv", [{"text": "x", "label": label} for label in ("10.0", "2")])
    data = builder("train.jsonl", val="val.csv")
    assert (data.info()["classes"], data.info()["class_counts"]) == (["1", "2", "10"], [1, 2, 1])
    assert {split: [item["targets"] for item in items] for split, items in contents(data).items()} == {
        "train": [2, 1, 0, 1],
        "val": [2, 1],
    }
    assert list(data.load("train").targets) == [2, 1, 0, 1]
    assert contents(builder("val.csv", classes=[10, 5, 2]))["train"][1]["targets"] == 2


def test_several_labels_in_any_notation():
    cells = ["a;b", '["b", "c"]', "['c']", "", "c | a"]
    write_csv("train.csv", [{"text": "x", "tags": cell} for cell in cells])
    data = builder("train.csv", columns={"labels": "Tags"})
    assert [item["targets"] for item in contents(data)["train"]] == [
        [1, 1, 0],
        [0, 1, 1],
        [0, 0, 1],
        [0, 0, 0],
        [1, 0, 1],
    ]
    assert data.info()["multi_label"]


def test_held_out_splits_share_no_image_and_ignore_the_rows_order():
    rows = [{"id": number, "image": f"{number % 20}.png", "text": f"w{number}", "label": 0} for number in range(60)]
    splits = []
    for name, ordered in (("a.csv", rows), ("b.csv", rows[::-1])):
        write_csv(name, ordered)
        data = builder(name, val_fraction=0.1, test_fraction=0.2, model_needs={"text": {}})  # No image is opened.
        splits.append({split: sorted(int(item["id"]) for item in items) for split, items in contents(data).items()})
    assert splits[0] == splits[1]
    assert [(len(ids), len({number % 20 for number in ids})) for ids in splits[0].values()] == [
        (42, 14),
        (6, 2),
        (12, 4),
    ]
    assert data.info()["words"] == sorted(f"w{number}" for number in splits[0]["train"])


def test_a_split_column_is_obeyed_and_its_test_rows_may_lack_labels():
    rows = zip(("Train", "train", "dev", "test"), ("a", "b", "a", ""), strict=True)
    write_csv("all.csv", [{"text": "x", "label": label, "split": split} for split, label in rows])
    found = contents(builder("all.csv", val_fraction=0.5, test_fraction=0.2))
    assert {split: [(item["id"], item.get("targets")) for item in items] for split, items in found.items()} == {
        "train": [(0, 0), (1, 1)],
        "val": [(2, 0)],
        "test": [(3, None)],
    }


def test_a_file_is_checked_once_and_again_when_it_changes(monkeypatch):
    write_csv("train.csv", ROWS)
    builder("train.csv")
    with monkeypatch.context() as patch:
        patch.setattr("framework.data.datasets.annotations.read_records", None)
        assert len(builder("train.csv").load("train")) == 3
    write_csv("train.csv", ROWS[:2])
    assert len(builder("train.csv").load("train")) == 2


def test_a_spawned_loader_worker_is_sent_no_rows():
    write_csv("train.csv", [{"text": "a long text " * 10, "label": number % 2} for number in range(20_000)])
    dataset = builder("train.csv", val_fraction=0.1).load("train")
    item, sent = dataset[19_000], pickle.dumps(dataset)
    assert len(sent) < 10_000
    assert pickle.loads(sent)[19_000]["id"] == item["id"]


def test_spellings_of_one_label_are_reported_and_other_signs_tell_labels_apart():
    usual = ["light blue"] * 2 + ["C", "C++", "C#", "1", "-1", "1.5", "15", ".", ",", "..."]
    typed = ["light blue.", "light  blue", "Light\u00a0blue,", "\uff4cight blue"]
    write_csv("typed.csv", [{"text": "x", "label": label} for label in usual + typed])
    report = problems("typed.csv")
    assert "the annotations have 4 problems" in report
    for line, label in enumerate(typed, len(usual) + 2):
        assert f"typed.csv:{line}: '{label}' is 'light blue' elsewhere" in report
    every = sorted({*usual, *typed})
    assert builder("typed.csv", classes=every).info()["classes"] == every


def test_a_val_file_without_the_label_column_is_named_and_a_test_file_is_not(caplog):
    write_csv("train.csv", [{"text": "x", "kind": kind} for kind in "ab"])
    write_csv("typo.csv", [{"text": "x", "knid": "a"}])
    options = {"columns": {"label": "kind"}, "model_needs": {"text": {}, "label": {}}}
    builder("train.csv", val="train.csv", test="typo.csv", **options)
    assert "has no column" not in caplog.text
    with pytest.raises(framework.DataError, match=r"typo\.csv: no 'kind', but knid"):
        builder("train.csv", val="typo.csv", **options)
    write_csv("bare.csv", [{"text": "x"}])
    builder("train.csv", val="bare.csv", **options)
    assert "bare.csv has no column 'kind', so the run is not validated" in caplog.text
