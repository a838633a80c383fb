"""A task of a user's marks spans of its texts, which `inspect` and the report show as text."""

import json
import re
from html import unescape
from pathlib import Path

import framework
from framework.cli import lockstep
from framework.data.marked_text import as_line

PARTS = """
import torch, framework

class Starts(framework.Task):
    columns = {"note": framework.Column("text"), "end": framework.Column("value", check=int, target=True)}
    def encode(self, sample): return {0: torch.ones(1), "targets": 0}
    def decode(self, output, batch): return {"span": [[1, 9]] * len(batch["id"])}
    def mark(self, sample, prediction):
        spans = [(0, sample["end"], "<i>true")] + ([(*prediction["span"], "predicted")] if prediction else [])
        return {"<u>note": framework.MarkedText(sample["note"], spans)}
"""
NOTE = "<b>👩‍🔬 {{ 1 + 1 }}\x1b[2J</p>\n&amp; 北京"


def test_the_texts_and_labels_of_a_users_task_stay_text(capsys):
    Path("starts").mkdir()
    Path("starts/parts.py").write_text(PARTS)
    Path("rows.json").write_text(json.dumps([{"note": f"{NOTE} {number}", "end": 6} for number in range(10)]))
    words = [
        "dataset={_target_:framework.data.Rows,train:rows.json,task:{_target_:starts.parts.Starts}}",
        *("model={_target_:torch.nn.Linear,in_features:1,out_features:2}", "env.user_dir=starts"),
        "training.max_updates=1",
    ]
    assert lockstep.main(["inspect", *words]) == 0
    assert "<u>note  [<b>👩‍🔬 | <i>true] {{ 1 + 1 }}\\x1b[2J</p>\\n&amp; 北京" in capsys.readouterr().out
    run = framework.train(None, words).save_dir
    assert lockstep.main(["report", str(run), "--trust"]) == 0
    page = (run / "report.html").read_text()
    (marked,) = re.findall(r'<p class="marked" dir="auto">(.*?)</p>', page, re.DOTALL)
    assert unescape(re.sub(r"<small.*?</small>|<mark .*?>|</mark>", "", marked))[:-2] == NOTE
    assert marked.count("<mark ") == marked.count("</mark>") == 4  # The two spans overlap.
    assert "<i>" not in page
    assert "<u>" not in page
    assert page.count("北京") == 1

    Path("rows.json").write_text(json.dumps([{"note": str(number), "end": 6} for number in range(10)]))
    assert lockstep.main(["inspect", *words]) == 2
    assert "Starts.mark() gave the span (0, 6, '<i>true') in '<u>note'" in capsys.readouterr().err


def test_a_long_text_is_shortened_around_its_spans():
    line = as_line(framework.MarkedText("a" * 9000 + "Paris" + "b" * 9000, [(9000, 9005, "place")]))
    assert len(line) < 700
    assert f"{'a' * 150}[Paris | place]{'b' * 150} … " in line
    line = as_line(framework.MarkedText("ab " * 9000, [(start, start + 2, "") for start in range(0, 27000, 3)]))
    assert len(line) < 2000
    assert line.count("[") == line.count("]")
    assert line.endswith(" … ")
