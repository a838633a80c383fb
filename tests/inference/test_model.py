"""`model/` by itself, and the files of predictions."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import framework
from framework.checkpoint.export import save_tensors
from framework.checkpoint.extra_state import extras_of, pack, read_extras, unsavable_type
from framework.cli import lockstep
from tests.support import runs
from tests.support.multimodal import TINY, shop, write_csv, write_shop, write_vqa


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    write_shop(folder / "shop", count=80)
    words = [*shop(folder / "shop"), *TINY["cnn_lstm"], "optimizer.lr=1e-2", "training.max_updates=40"]
    return framework.train(None, [*words, f"env.save_dir={folder / 'run'}", "training.evaluation_interval=99"]).save_dir


@pytest.fixture
def photos(trained):
    return trained.parent / "shop" / "photos"


@pytest.fixture
def infer(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert lockstep.main(["infer", *map(str, words)]) == code
        output = capsys.readouterr()
        return output.err if code else json.loads(output.out)

    return run


def test_a_copied_folder_answers_with_its_own_vocabularies_and_unpickles_nothing(trained, photos, infer, monkeypatch):
    shutil.copytree(trained / "model", "copy")
    write_csv("items.csv", [{"photo": photos / "1.png", "title": "aardvark large", "category": "large red"}])
    with monkeypatch.context() as patch:
        for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
            patch.setattr(module, name, None)
        before = torch.get_rng_state()
        answer = infer("copy", "--image", photos / "1.png", "--text", "aardvark large")
        assert torch.equal(before, torch.get_rng_state())
    assert (answer["label"], next(iter(answer["top"]))) == ("large red", "large red")
    assert {path.suffix for path in Path("copy").iterdir()} == {".json", ".safetensors"}

    # The same on other annotations, where a new vocabulary would number words and classes otherwise.
    predicted = framework.train(
        trained, ["run_type=predict", f"dataset.test={Path('items.csv').resolve()}", "dataset.train=gone.csv"]
    )
    (row,) = runs.json_lines(predicted.save_dir / "predictions" / "test.jsonl")
    assert (row["label"], row["confidence"]) == ("large red", pytest.approx(answer["confidence"], abs=1e-6))


def odd_images():
    upright = Image.new("RGB", (16, 32), "red")
    upright.paste("blue", (0, 0, 16, 12))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("phone.png", exif=exif)
    for mode, name in (("RGB", "plain.png"), ("L", "grey.jpg"), ("CMYK", "cmyk.jpg")):
        upright.convert(mode).save(name)
    return ["plain.png", "phone.png", "grey.jpg", "cmyk.jpg"]


def test_a_folder_of_odd_images_is_the_same_in_training_and_in_inference(infer):
    for split in ("train", "test"):
        for number, name in enumerate(odd_images()):
            (folder := Path("photos", split, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            shutil.copy(name, folder)
    words = ["dataset=image_folder", "dataset.root=photos", "dataset.image_processor.size=16", "model=mlp"]
    words += ["dataset.val_fraction=0", "dataset.check_overlap=false"]
    run = framework.train(None, [*words, "training.max_updates=2"]).save_dir
    framework.train(run, ["run_type=predict"])
    rows = runs.json_lines(run / "predictions" / "test.jsonl")
    assert len(rows) == 4
    for row in rows:
        answer = infer(run, "--image", Path(row["id"]).name)
        assert answer["confidence"] == pytest.approx(row["confidence"], abs=1e-5)


def test_a_vqa_model_answers_in_its_own_words_without_its_annotations(infer):
    write_vqa("vqa")
    words = ["dataset=vqa2", "dataset.root=vqa", "dataset.image_processor.size=16", "objective=vqa", *TINY["cnn_lstm"]]
    run = framework.train(
        None, [*words, "optimizer.lr=1e-2", "training.max_updates=40", "training.evaluation_interval=99"]
    )
    for file in Path("vqa").glob("*.json"):
        file.write_text(file.read_text().replace("blue", "azure").replace("What", "Which"))
    for number, colour in ((300, "blue"), (301, "red")):
        image = f"vqa/test2015/COCO_test2015_{number:012}.jpg"
        assert infer(run.save_dir / "model", "--image", image, "--text", "What colour is it?")["label"] == colour


def test_any_kind_of_image_is_the_same_in_a_run_and_in_inference(trained, infer):
    names = odd_images()
    write_csv("odd.csv", [{"photo": Path(name).resolve(), "title": "small"} for name in names])
    predicted = framework.train(trained, ["run_type=predict", f"dataset.test={Path('odd.csv').resolve()}"])
    rows, model = runs.json_lines(predicted.save_dir / "predictions" / "test.jsonl"), framework.load_model(trained)
    for name, row in zip(names, rows, strict=True):
        assert infer(trained, "--image", name, "--text", "small")["confidence"] == pytest.approx(
            row["confidence"], abs=1e-5
        )
        assert model.predict(image=Image.open(name), text="small")["scores"] == pytest.approx(row["scores"], abs=1e-4)
    assert rows[0]["scores"] == pytest.approx(rows[1]["scores"], abs=1e-5)


def test_csv_predictions_have_a_column_a_class_and_no_formula(trained, photos):
    write_csv("new.csv", [{"id": own, "photo": photos / "0.png", "title": "small"} for own in ("=1+1", "00123", "-5")])
    words = ["run_type=predict", "prediction.format=csv", f"dataset.test={Path('new.csv').resolve()}"]
    with (framework.train(trained, words).save_dir / "predictions" / "test.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["'=1+1", "00123", "-5"]
    assert (rows[0]["label"], rows[0]["p(small blue)"]) == ("small blue", rows[0]["confidence"])
    assert sum(float(value) for name, value in rows[0].items() if name.startswith("p(")) == pytest.approx(1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--text=small"], "The model needs image as well"),
        ([], "Give the model its input: image and text"),
        (["--features=a.npy"], "takes no features"),
        (["--text=small", "--image=gone.png"], "gone.png cannot be read as an image: No such file"),
        (["--text=small", "--task=vqa"], "has no tasks"),
    ],
)
def test_wrong_inputs_are_named(trained, infer, words, message):
    assert message in infer(trained, *words, code=2)


@pytest.mark.parametrize(
    ("place", "spec"),
    [
        ("model", {"_target_": "pathlib.Path.touch", "_args_": [{"_target_": "pathlib.Path", "_args_": ["ran"]}]}),
        ("model", {"_target_": "framework.train", "config": "digits"}),
        ("model", {"_target_": "framework.models.multimodal.pooled.copy.sys.exit"}),
        ("model", {"_target_": "framework.models.TransformersModel", "name": "someone/else"}),
        ("model", {"_target_": "framework.models.CausalLM", "name": "someone/else", "pretrained": False}),
        ("task", {"_target_": "pathlib.Path.touch", "_args_": [{"_target_": "pathlib.Path", "_args_": ["ran"]}]}),
        ("model", {"_target_": "framework.models.TorchvisionClassifier", "name": "resnet18", "weights": "DEFAULT"}),
        ("processors", {"image": {"_target_": "framework.data.ImageProcessor", "eval": [{"_target_": "os.getpid"}]}}),
        ("processors", {"text": {"_target_": "framework.data.TextProcessor", "tokenizer": "someone/else"}}),
        ("processors", {"text": {"_target_": "framework.models.TransformersEncoder", "_partial_": True}}),
    ],
)
def test_a_folder_that_names_other_code_or_files_is_refused(trained, infer, place, spec):
    shutil.copytree(trained / "model", "copy")
    Path("copy/model.json").write_text(json.dumps(json.loads(Path("copy/model.json").read_text()) | {place: spec}))
    assert "trust=True" in infer("copy", "--text=x", code=2)
    assert not Path("ran").exists()


def test_damaged_folders_are_named(trained, infer):
    assert "neither a run folder nor its model/" in infer("nowhere", code=2)
    shutil.copytree(trained / "model", "copy")
    Path("copy/model.safetensors").write_bytes(Path("copy/model.safetensors").read_bytes()[:999])
    assert "is not a whole safetensors file" in infer("copy", code=2)
    Path("copy/model.json").write_text('{"format_version": 99}')
    assert "Upgrade Lockstep" in infer("copy", code=2)


PROJECT = """
import torch, framework

class Length:
    def __init__(self, scale: float): self.scale = scale
    def __call__(self, text): return {"length": torch.tensor([len(text) * self.scale])}

class Texts(framework.DatasetBuilder):
    def __init__(self, process): self.process = process
    def load(self, split): return [{**self.process("x" * n), "targets": int(n > 4)} for n in range(10)]
    def processors(self): return {"text": self.process}

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(1, 2)
    def forward(self, batch): return {"scores": super().forward(batch["length"]), "length": batch["length"]}
"""


def test_a_projects_model_and_processor_load_only_with_trust(infer):
    Path("mine/configs").mkdir(parents=True)
    Path("mine/parts.py").write_text(PROJECT)
    Path("mine/configs/base.yaml").write_text(
        "dataset: {_target_: mine.parts.Texts, process: {_target_: mine.parts.Length, scale: 0.5}}\n"
        "model: {_target_: mine.parts.Net}\ntraining: {max_updates: 1}\n"
    )
    run = framework.train("mine/configs/base.yaml").save_dir
    assert "not Lockstep's: mine.parts.Length, mine.parts.Net" in infer(run, "--text=abc", code=2)
    assert infer(run, "--text=abc", "--trust")["length"] == [1.5]
    shutil.move("mine", Path("moved/mine").resolve())
    assert "--user-dir" in infer(run, "--text=abc", "--trust", code=2)
    assert infer(run, "--text=abc", "--trust", "--user-dir=moved/mine")["length"] == [1.5]


def test_a_processor_that_cannot_be_saved_is_refused_before_training():
    Path("theirs").mkdir()
    Path("theirs/parts.py").write_text(PROJECT.replace('{"text": self.process}', '{"text": Length(2)}'))
    dataset = "dataset={_target_:theirs.parts.Texts,process:{_target_:theirs.parts.Length,scale:1}}"
    with pytest.raises(framework.ConfigError, match=r"processors cannot be saved.*Length.*export_arguments"):
        framework.train(
            None, [dataset, "model._target_=theirs.parts.Net", "env.user_dir=theirs", "training.max_updates=1"]
        )


def test_digits_reads_a_picture(infer):
    run = framework.train("digits", ["training.max_updates=2"]).save_dir
    framework.train(run, ["run_type=predict"])
    pixels = framework.data.Digits().load("test")[0]["image"][0]
    Image.fromarray((pixels * 255).round().byte().numpy()).save("digit.png")
    expected = runs.json_lines(run / "predictions" / "test.jsonl")[0]["scores"]
    assert framework.load_model(run).predict(image="digit.png")["scores"] == pytest.approx(expected, abs=1e-3)


def test_state_that_is_no_tensor_comes_back_without_pickle():
    state = {
        "plain": {
            1: (2.5, None),
            "tensor": [torch.arange(3)],
            "set": {"a"},
            "numpy": np.float32(2),
            "inf": float("inf"),
        }
    }
    tensors, metadata = pack(state)
    save_tensors(tensors, extras_of(Path("model.safetensors")), metadata)
    again = read_extras(Path("model.safetensors"))
    assert again["plain"].pop("tensor")[0].tolist() == state["plain"].pop("tensor")[0].tolist()
    assert again == state
    assert (unsavable_type(state), unsavable_type({"odd": [object()]})) == (None, "object")


def test_prediction_minds_no_labels_and_augments_nothing(trained, photos):
    rows = [{"photo": photos / "1.png", "title": "large", "category": label} for label in ("large red", "", "unknown")]
    write_csv("partly.csv", rows)
    words = ["run_type=predict", "prediction.split=train", f"dataset.train={Path('partly.csv').resolve()}"]
    words += ["dataset.val_fraction=0", "dataset.test_fraction=0", "dataset.image_processor.train=[RandomInvert]"]
    written = runs.json_lines(framework.train(trained, words).save_dir / "predictions" / "train.jsonl")
    expected = framework.load_model(trained).predict(image=photos / "1.png", text="large")["scores"]
    assert [row["scores"] for row in written] == [pytest.approx(expected, abs=1e-4)] * 3


def test_inputs_of_the_wrong_kind_are_named(trained, photos):
    model, good = framework.load_model(trained), {"image": photos / "1.png", "text": "large"}
    for samples, message in [
        ([good | {"text": float("nan")}], "A text must be a string, not nan"),
        ([good | {"image": np.zeros((4, 4, 3))}], "or a Pillow image, not ndarray"),
        ([good, {"image": good["image"]}], "Sample 1 has image, and sample 0 has image, text"),
    ]:
        with pytest.raises(framework.LockstepError, match=message):
            model.predict_batch(samples)
