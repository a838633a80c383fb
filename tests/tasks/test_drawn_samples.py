"""The loggers and the report draw the worst samples first, and give a task the same rows."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import framework
from framework.cli import lockstep
from framework.evaluation.sheets import sheet_of

PARTS = """
import torch, framework
from PIL import Image

DRAWN = []

class Shades(framework.Task):
    columns = {"x": framework.Column("value", check=float), "y": framework.Column("value", check=float, target=True)}
    def encode(self, sample): return {name: torch.tensor([value]) for name, value in sample.items()}
    def decode(self, output, batch): return {"shade": [Image.new("L", (2, 1), int(x)) for x in batch["x"]]}
    def truth(self, batch): return {"true": batch["y"][:, 0]}
    def review(self, row): return framework.Review(abs(row["shade"].getpixel((0, 0)) - row["true"]))
    def draw(self, sample, prediction):
        assert prediction["true"] == sample["y"]
        DRAWN.append(prediction["id"])
        return prediction["shade"]

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(1, 1)
    def forward(self, batch): return super().forward(batch["x"])

class Distance(torch.nn.Module):
    def forward(self, output, batch): return (output["scores"] - batch["y"]).abs().sum()

class Pictures:
    def log(self, *_): pass
    def close(self): pass
    def log_pictures(self, update, split, pictures):
        pictures["samples"].save("sheet.png")
        open("drawn.json", "w").write(str(DRAWN))
"""


def test_the_worst_samples_are_drawn_first_whatever_the_batches():
    Path("shades").mkdir()
    Path("shades/parts.py").write_text(PARTS)
    errors = np.random.default_rng(0).integers(0, 20, 60)
    Path("train.csv").write_text("x,y\n" + "".join(f"{x},{x}\n" for x in range(200, 210)))
    Path("val.csv").write_text("x,y\n" + "".join(f"{x},{x + error}\n" for x, error in enumerate(errors)))
    words = [
        "dataset={_target_:framework.data.Rows,train:train.csv,val:val.csv,task:{_target_:shades.parts.Shades}}",
        *("model._target_=shades.parts.Net", "env.user_dir=shades", "loggers.pictures._target_=shades.parts.Pictures"),
        *("losses.cross_entropy=null", "losses.distance._target_=shades.parts.Distance", "metrics.accuracy=null"),
        *("training.max_updates=1", "training.batch_size=7", "training.evaluate_at_start=false"),
    ]
    run = framework.train(None, words).save_dir
    worst = np.argsort(-errors, kind="stable").tolist()
    assert json.loads(Path("drawn.json").read_text())[-12:] == worst[:12]
    sheet = Image.open("sheet.png")
    assert [sheet.getpixel(place)[0] for place in [(20, 20), (700, 20), (20, 400)]] == worst[:3]
    assert lockstep.main(["report", str(run), "--trust"]) == 0
    shown = (run / "report.html").read_text().split('<div class="id faint">id ')[1:]
    assert [int(text.partition("<")[0]) for text in shown] == worst[:24]
    written = (run / "predictions/val.jsonl").stat().st_mtime_ns
    assert lockstep.main(["report", str(run), "--trust"]) == 0
    assert (run / "predictions/val.jsonl").stat().st_mtime_ns == written


def test_a_sheet_keeps_each_pictures_shape():
    sheet = sheet_of([(0, Image.new("RGB", (900, 30), "red")), ("a" * 999, Image.new("L", (1, 5000)))])
    red = np.argwhere((np.array(sheet) == (255, 0, 0)).all(-1))
    assert (red.max(0) - red.min(0) + 1).tolist() == [43, 1280]
    assert sheet.width < 1400
