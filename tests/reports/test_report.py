"""`lockstep report`, and the targets and losses of prediction files."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

import framework
from framework.checkpoint.store import checksum
from framework.cli import lockstep
from framework.reports.charts import COLOURS, Series, line_chart
from tests.support import multimodal, runs, tables
from tests.support.multimodal import TINY, shop

SCRIPT = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def after(self, text, count=1):
        return self.texts[self.texts.index(text) + 1 :][:count]


def report(*words):
    assert lockstep.main(["report", *map(str, words), "--to", "page.html"]) == 0
    page = Page("page.html")
    assert not {"script", "link", "iframe"} & set(page.tags)
    assert all(link.startswith("data:") for link in page.links)
    return page


def test_a_classifiers_report_has_scikit_learns_scores_and_keeps_text_as_text():
    rows = multimodal.write_shop("shop", count=120)
    renamed = [
        row | {"category": row["category"].replace("small red", SCRIPT), "title": f"<b>{row['title']}"} for row in rows
    ]
    multimodal.write_csv("shop/items.csv", renamed)
    trained = framework.train(None, [*shop("shop"), *TINY["concat"], "training.max_updates=6", "optimizer.lr=0.0123"])
    page = report(trained.save_dir, "--split=test")
    written = runs.json_lines(trained.save_dir / "predictions" / "test.jsonl")
    assert [row["target_label"] for row in written] == [
        row["category"] for row in renamed if row["id"] in {own["id"] for own in written}
    ]
    assert sum(row["loss"] for row in written) / len(written) == pytest.approx(trained["test"]["loss"], abs=1e-5)
    true, predicted = ([row[key] for row in written] for key in ("target_label", "label"))
    _, recall, f1, count = precision_recall_fscore_support(true, predicted, labels=[SCRIPT], zero_division=0)
    samples, _, *scores = page.after(SCRIPT, 4)
    assert [samples, *scores] == [str(count[0]), f"{recall[0]:.3f}", f"{f1[0]:.3f}"]
    worst = max(written, key=lambda row: row["loss"])
    title = next(row["title"] for row in renamed if row["id"] == worst["id"])
    assert page.after("Worst samples", 3) == [title, "true", worst["target_label"]]
    assert sum(not link.startswith("data:image/svg") for link in page.links) == 24
    assert page.after("optimizer.lr") == ["0.0123"]
    assert "training.seed" not in page.texts

    # Labels that the model never saw keep nobody from predicting.
    multimodal.write_csv("shop/new.csv", [row | {"category": "other"} for row in rows[:3]])
    new = framework.train(trained.save_dir, ["run_type=predict", "dataset.test=new.csv"])
    assert not runs.json_lines(new.save_dir / "predictions" / "test.jsonl")[0].keys() & {"target", "loss"}
    shutil.rmtree("shop")
    assert any("shows no samples" in text for text in report(trained.save_dir).texts)


def test_a_regression_shows_its_rows_and_a_sound_can_be_heard():
    multimodal.write_csv("houses.csv", houses := tables.houses())
    words = [
        "dataset=table",
        "dataset.train=houses.csv",
        "dataset.target=price",
        "model=tabular",
        "objective=regression",
    ]
    trained = framework.train(None, [*words, "training.max_updates=2"])
    page, written = report(trained.save_dir), runs.json_lines(trained.save_dir / "predictions" / "val.jsonl")
    assert sum(row["loss"] for row in written) / len(written) == pytest.approx(trained["val"]["loss"], rel=1e-5)
    worst = max(written, key=lambda row: abs(row["target"] - row["prediction"]))
    assert page.after("Worst samples", 2) == ["true", f"{worst['target']:,.7g}"]
    assert page.after("town")[0] in {house["town"].casefold() for house in houses}
    tables.write_sounds("sounds")
    trained = framework.train(
        None, ["dataset=audio_folder", "dataset.root=sounds", "model=audio_only", "training.max_updates=1"]
    )
    assert any(link.startswith("data:audio/wav;base64,UklGR") for link in report(trained.save_dir).links)


def test_runs_are_compared_and_neither_a_secret_nor_a_projects_code_gets_in(monkeypatch, capsys):
    monkeypatch.setenv("LAB_TOKEN", "hunter2-hunter2")
    noted = ["dataset._target_=lab.parts.Cached", "dataset.note=${oc.env:LAB_TOKEN}", "training.max_updates=8"]
    runs.train("a", *noted)
    runs.interrupt("b", 7, *noted, "optimizer.lr=0.2")
    monkeypatch.delenv("LAB_TOKEN")
    page = report("a", "b")
    assert page.after("optimizer.lr", 2) + page.after("dataset.note") == ["0.1", "0.2", "***"]
    assert page.after("state", 2) == ["finished, at update 8 of 8", "interrupted, at update 7 of 8"]
    assert "Worst samples" not in report("a").texts
    assert "add --trust" in capsys.readouterr().err
    assert "Worst samples" not in report("b", "--trust").texts
    assert "LAB_TOKEN" in capsys.readouterr().err  # The run has stored only the variable's name.
    monkeypatch.setenv("LAB_TOKEN", "hunter2-hunter2")
    assert "Worst samples" in report("b", "--trust").texts
    assert "hunter2" not in Path("page.html").read_text()
    assert lockstep.main(["report", "a", "nowhere"]) == lockstep.main(["report", "a", "--to", "a/run.json"]) == 2


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    points = [(update, 9.0 if update == 54_321 else None if update == 7 else 1.0) for update in range(100_000)]
    svg = urlopen(line_chart("loss", [Series("train", points)]).data_url()).read().decode()
    (line,) = re.findall(rf'<path d="([^"]+)"[^>]*stroke: {COLOURS[0]}', svg)
    heights = re.findall(r"[ML] \S+ (\S+)", line)
    assert len(heights) < 310
    assert len(set(heights)) == 2


def test_one_logit_is_two_classes():
    words = [f"dataset.{split}._target_=lab.plain.Binary" for split in ("train", "val")]
    words += ["losses.fit={_target_:framework.losses.BinaryCrossEntropy}", "metrics=null"]
    words += ["dataset.train.part=train", "dataset.val.part=val", "model.outputs=1"]
    runs.train("run", *words, "training.max_epochs=1", config=str(runs.LAB / "configs" / "plain.yaml"))
    page, written = report("run", "--trust"), runs.json_lines("run/predictions/val.jsonl")
    missed = sum(row["target"] == 1 and row["scores"][0] <= 0 for row in written)
    positives = sum(row["target"] == 1 for row in written)
    table = page.after("F1", 10)
    assert table[table.index("1") :][1:4:2] == [str(positives), f"{1 - missed / positives:.3f}"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_strangers_checkpoint_is_not_unpickled():
    framework.train("digits", ["training.max_updates=1", "env.save_dir=run", "loggers=null"])
    shutil.rmtree("run/model")
    (checkpoint,) = Path("run/checkpoints").iterdir()
    torch.save(torch.load(checkpoint / "state.pt", weights_only=False) | {"rates": Trap()}, checkpoint / "state.pt")
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"]["state.pt"] = checksum(checkpoint / "state.pt")
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    assert "Worst samples" in report("run").texts
    assert not Path("sprung").exists()
