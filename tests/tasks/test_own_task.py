"""Tasks from outside the package: the page of the docs, the template, and what goes wrong."""

import base64
import io
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import framework
from framework.cli import lockstep, train
from tests.support import docs, runs
from tests.support.processes import BIN, ROOT, free_port, wait_until

PAGE = ROOT / "docs" / "own-task.md"
KEYPOINTS = ["task=keypoints", "env.user_dir=keypoints", "dataset.train=sticks/rows.jsonl", "env.save_dir=run"]


@pytest.fixture
def project():
    for _, text in docs.blocks(PAGE):
        docs.write_if_file(text)
    runpy.run_path("keypoints/make_data.py")


@pytest.mark.slow
@pytest.mark.ranks
def test_the_page_goes_from_pictures_to_a_served_and_exported_model(project, start, capsys):
    port = str(free_port())
    _, inspect, training, verify, one, whole, report, export, example, serve, ask = (
        shlex.split(line.replace("8000", port)) for line in docs.commands(PAGE)
    )

    def printed(words):
        capsys.readouterr()
        assert lockstep.main(words[1:]) == 0
        return capsys.readouterr().out

    assert Image.open(re.search(r"train are drawn in (.*)", printed(inspect))[1]).width > 700
    assert train.main(training[1:]) == 0
    assert runs.status("runs/sticks")["world_size"] == 2
    assert runs.result("runs/sticks")["test"]["close_share"] > 0.9
    assert "Verification passed" in printed(verify)

    rows, points = runs.json_lines("sticks/rows.jsonl"), json.loads(printed(one))["points"]
    assert np.allclose(points, rows[0]["points"], atol=3)
    everything = [json.loads(line)["points"] for line in printed(whole).splitlines()]
    assert lockstep.main(["infer", "runs/sticks", "--image=sticks/0.png"]) == 2  # It is a project's code.

    printed(report)
    page = Path("runs/sticks/report.html").read_text()
    assert page.count("data:image/jpeg") == page.count("pixels off") == 24
    for row in runs.json_lines("runs/sticks/predictions/val.jsonl"):
        assert row["true_points"] == rows[row["id"]]["points"]
        assert np.allclose(row["points"], everything[row["id"]], atol=1e-3)

    printed(export)
    assert np.shape(json.loads(start(sys.executable, *example[1:]).expect(0))["positions"]) == (2, 2)
    import onnxruntime

    picture = Image.open("sticks/0.png")
    pixels = 1 - np.array(picture.resize((32, 32)), np.float32).transpose(2, 0, 1) / 255
    (positions,) = onnxruntime.InferenceSession("sticks_onnx/model.onnx").run(None, {"image": pixels[None]})
    assert np.allclose(positions[0] * picture.size, points, atol=1e-3)

    server = start(BIN / serve[0], *serve[1:])
    wait_until(lambda: "Serving" in server.output, explain=lambda: server.output)
    assert np.allclose(json.loads(start(*ask, "--silent").expect(0))["points"], points, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def decode", "def decod", r"Keypoints has no method decode\(output, batch\)"),
        ("def encode(self, sample)", "def encode(self)", r"encode\(\) must take the arguments of encode\(sample\)"),
        ('Column("image")', 'Column("imgae")', "unknown kind imgae. Did you mean 'image'"),
        ("        return item\n", "        return item['image']\n", r"Keypoints.encode\(\) returned a Tensor"),
        (".resize((self.side, self.side))", "", r"Keypoints.encode\(\) gave 'image' in several shapes"),
        ('if "points" in sample:', "if True:", r"Keypoints.encode\(\) reads 'points', which a sample lacks"),
        ('["size"][:, None]}', '["size"][:, None], "all": [1]}', r"Keypoints.decode\(\) gave 1 entries as 'all'"),
        ('batch["points"]}', 'batch["points"].sum()}', r"Keypoints.truth\(\) gave a single Tensor"),
        ("        return picture\n", "", r"Keypoints.draw\(\) returned a NoneType"),
    ],
)
def test_a_mistake_in_a_task_is_named_before_training(project, capsys, old, new, message):
    code = Path("keypoints/task.py").read_text()
    assert code.count(old) == 1
    Path("keypoints/task.py").write_text(code.replace(old, new))
    assert train.main(KEYPOINTS) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("run/checkpoints").exists()


def test_bad_rows_are_reported_together_by_line(project, capsys):
    rows = runs.json_lines("sticks/rows.jsonl")
    rows[1]["points"], rows[2]["points"], rows[3]["image"] = [[1, 2]], [[1, 2], [900, 4]], "gone.png"
    del rows[4]["points"]
    Path("sticks/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert train.main(KEYPOINTS) == 2
    error = capsys.readouterr().err
    assert "4 problems" in error
    for line, words in enumerate(("must be two points", "outside the picture", "gone.png", "no 'points'"), 2):
        assert re.search(rf"rows.jsonl:{line}: .*{words}", error)


def test_a_new_task_trains_at_once(capsys):
    assert lockstep.main(["new", "my work/prices", "--task"]) == 0
    _, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    result = framework.train(None, words)
    assert result["test"]["same_answer"] > 0.9
    assert framework.load_model(result.save_dir, trust=True).predict(text="A hat for 31 euros") == {"answer": "31"}


MASKS = """
import io, numpy as np, torch, framework
from PIL import Image

def opened(file):
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)

class Masks:
    columns = {
        "image": framework.Column("image"),
        "mask": framework.Column("file", opened, target=True),
        "thing": framework.Column("value", target=True),
    }
    def __init__(self, things: list[str] | None = None): self.things = things
    def info(self, rows):
        self.things = sorted({row["thing"] for row in rows})
        return {"things": self.things}
    def encode(self, sample):
        item = {"image": torch.tensor(np.array(sample["image"])).permute(2, 0, 1) / 255}
        return item | ({"targets": torch.tensor(np.array(sample["mask"])).long()} if "mask" in sample else {})
    def decode(self, output, batch):
        masks = [Image.fromarray(mask.byte().numpy()) for mask in output["scores"].argmax(1)]
        return {"mask": masks, "things": [self.things] * len(masks)}
    def draw(self, sample, prediction): return prediction["mask"].point(lambda value: 255 * value)

class Net(torch.nn.Conv2d):
    def __init__(self, things): super().__init__(3, len(things), 1)
    def forward(self, batch): return super().forward(batch["image"])

class Pictures:
    def log(self, *_): pass
    def close(self): pass
    def log_pictures(self, update, split, pictures): pictures["samples"].save(f"{split}.png")
"""


def test_a_task_may_predict_pictures_from_a_csv_with_an_unlabelled_test_file(capsys):
    Path("masks").mkdir()
    Path("masks/parts.py").write_text(MASKS)
    truth = torch.rand(24, 6, 6, generator=torch.Generator().manual_seed(0)).round().byte().numpy()
    for number, mask in enumerate(truth):
        Image.fromarray(mask).save(f"mask{number}.png")
        Image.fromarray(mask * 255).save(f"{number}.png")
    lines = (f"{number}.png,mask{number}.png,{'ab'[number % 2]}\n" for number in range(20))
    Path("train.csv").write_text("Photo,mask,thing\n" + "".join(lines))
    Path("test.csv").write_text("Photo\n" + "".join(f"{number}.png\n" for number in range(20, 24)))
    words = [
        "dataset={_target_:framework.data.Rows,train:train.csv,test:test.csv,task:{_target_:masks.parts.Masks}}",
        *("dataset.columns.image=photo", "model._target_=masks.parts.Net", "env.user_dir=masks"),
        *("loggers.pictures._target_=masks.parts.Pictures", "optimizer.lr=0.3", "training.max_updates=20"),
    ]
    run = framework.train(None, words).save_dir
    assert Image.open("val.png").width > 256
    framework.train(run, ["run_type=predict"])
    for row, mask in zip(runs.json_lines(run / "predictions" / "test.jsonl"), truth[20:], strict=True):
        assert row["things"] == ["a", "b"]
        assert np.array_equal(Image.open(run / "predictions" / row["mask"]), mask)
    assert lockstep.main(["report", str(run), "--trust", "--split=test"]) == 0
    assert (run / "report.html").read_text().count("data:image/jpeg") == 4
    capsys.readouterr()
    assert lockstep.main(["infer", str(run), "--trust", "--image=23.png"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row["things"] == ["a", "b"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(row["mask"].partition(",")[2]))), truth[23])


TAGS = """
import torch, framework, framework.data

class Tags:
    columns = {"words": framework.Column("json"), "tags": framework.Column("json", target=True)}
    def __init__(self, classes=None, vocabulary=()): self.classes, self.vocabulary = classes, vocabulary
    def info(self, rows):
        rows = list(rows)
        self.classes, self.vocabulary = (sorted({x for row in rows for x in row[key]}) for key in ("tags", "words"))
        return {"classes": self.classes, "vocabulary": self.vocabulary}
    def encode(self, sample):
        item = {"known": torch.tensor([int(word in self.vocabulary) for word in sample["words"]])}
        if "tags" in sample:
            item["targets"] = torch.tensor([self.classes.index(tag) for tag in sample["tags"]])
        return item
    def named(self, rows): return [[self.classes[number] for number in row] for row in rows]
    def decode(self, output, batch): return {"tags": self.named(output["scores"].argmax(1))}
    def truth(self, batch): return {"true_tags": self.named(batch["targets"])}

class Net(torch.nn.Embedding):
    def __init__(self): super().__init__(2, 3)
    def forward(self, batch): return super().forward(batch["known"]).transpose(1, 2)

class Places:
    output_key, target_key = "tags", "true_tags"
    def reset(self): self.count = 0
    def update(self, tags, true_tags): self.count += sum(row.count("place") for row in true_tags)
    def compute(self): return self.count

class Conll(framework.data.Rows):
    def records(self, path, layout, problems):
        for number, block in enumerate(path.read_text().split("\\n\\n")):
            words, tags = zip(*map(str.split, block.splitlines()))
            yield 4 * number + 1, {"words": words, "tags": tags}
"""
TAGGING = [
    "dataset={_target_:tags.parts.Conll,train:train.conll,test:test.conll,task:{_target_:tags.parts.Tags}}",
    *("model._target_=tags.parts.Net", "env.user_dir=tags", "env.save_dir=run", "training.max_updates=1"),
    *("losses.cross_entropy=null", "losses.tags._target_=torch.nn.CrossEntropyLoss"),
    *("metrics.accuracy=null", "metrics.places._target_=tags.parts.Places"),
]


@pytest.fixture
def tagging():
    Path("tags").mkdir()
    Path("tags/parts.py").write_text(TAGS)
    for name, numbers in {"train": range(20), "test": range(20, 23)}.items():
        Path(f"{name}.conll").write_text("\n\n".join(f"Ann name\nin other\nRoom{n} place" for n in numbers))


def test_a_metric_may_read_the_truth_of_a_format_of_ones_own(tagging, capsys):
    assert train.main(TAGGING) == 0
    assert runs.result("run")["test"]["places"] == 3
    assert re.search(r"targets +int64 \[1, 3\]: 0 1 2\n", capsys.readouterr().out)  # They are no row of flags.


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("test.conll", "Room21 place", "Room21 room", r"test.conll:5: ValueError: 'room' is not in list"),
        ("tags/parts.py", ', "vocabulary": self.vocabulary', "", r"Tags.info\(\) learns .* a sample differently"),
        ("tags/parts.py", '"classes": self.classes, ', "", r"Tags.info\(\) learns .* fails with TypeError"),
        (
            "tags/parts.py",
            ', "vocabulary": self.vocabulary}',
            '}\n    def export_arguments(self): return {"vocabulary": self.vocabulary}',
            r"Tags.info\(\) learns .* a sample differently",
        ),
    ],
)
def test_what_would_go_wrong_only_after_training_is_refused_before(tagging, capsys, file, old, new, message):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert train.main(TAGGING) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("run/checkpoints").exists()


SPEECH = """
import torch, framework

class Spell:
    generates = True
    columns = {"number": framework.Column("value", int), "word": framework.Column("text", target=True)}
    def encode(self, sample): return dict(sample)
    def decode(self, output, batch): return {"text": [" ".join(map(str, own)) for own in output["tokens"]]}
    def truth(self, batch): return {"references": [[word] for word in batch["word"]]}

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(1, 1)
    def forward(self, batch):
        if "generation" in batch:
            return {"tokens": [[n] * batch["generation"]["max_new_tokens"] for n in batch["number"].tolist()]}
        return {"loss": self.weight.square().sum()}
"""


def test_a_task_that_generates_gets_the_settings_and_the_metrics_of_text():
    Path("spelling").mkdir()
    Path("spelling/parts.py").write_text(SPEECH)
    Path("rows.csv").write_text("number,word\n" + "".join(f"{n},{n} {n if n % 2 else 'x'}\n" for n in range(8)))
    words = [
        "dataset={_target_:framework.data.Rows,train:rows.csv,val:rows.csv,task:{_target_:spelling.parts.Spell}}",
        *("model._target_=spelling.parts.Net", "env.user_dir=spelling", "losses.cross_entropy=null"),
        *("losses.own._target_=framework.losses.ModelLoss", "metrics.accuracy=null", "generation.max_new_tokens=2"),
        *("metrics.same._target_=framework.metrics.ExactMatch", "training.max_updates=1"),
    ]
    result = framework.train(None, words)
    assert result["val"]["same"] == 0.5
    model = framework.load_model(result.save_dir, trust=True)
    assert model.predict(number="7", generation={"max_new_tokens": 3}) == {"text": "7 7 7"}
