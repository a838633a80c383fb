"""Two images a sample, with or without a text."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import image_pairs
from tests.support.multimodal import CONV, WORDS, prepared, write_csv

TASK = ["task=image_pair_classification", "dataset.image_processor.size=16", "loggers=null", "env.save_dir=run"]
TABLE = [*TASK, "dataset.train=rows.csv", *CONV]
NLVR2 = [*TASK, "dataset.root=nlvr2", "dataset.train=train.json", "dataset.test=dev.json"]
VILT = "hidden_size:32,num_hidden_layers:1,num_attention_heads:2,intermediate_size:32,patch_size:16"
LEARNING = ["model.image_encoder.channels=[32]", "optimizer.lr=0.005", "training.max_epochs=12"]
PAIRS = {"model_needs": {"image": {"size": 8}, "label": {}}, "image_pairs": True}


def printed(capsys, *words):
    capsys.readouterr()
    assert lockstep.main(list(words)) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_label_that_needs_both_images_and_their_order_is_learnt_and_predicted(capsys):
    image_pairs.write_table("rows.csv", 90)
    result = framework.train(None, [*TABLE, *LEARNING])
    assert result["test"]["accuracy"] == 1
    model, (first, second) = framework.load_model("run"), ("pictures/0a.png", "pictures/0b.png")
    answer = model.predict(image=first, image_pair=second)
    assert (answer["label"], model.predict(image=second, image_pair=first)["label"]) == ("follows", "precedes")
    with pytest.raises(framework.ConfigError, match="both image and image_pair"):
        model.predict(image=first)
    (flagged,) = printed(capsys, "infer", "run", "--image", first, "--image", second)
    from_file = printed(capsys, "infer", "run", "--file", "rows.csv")[0]
    with TestClient(create_app(model, 4, Limits(), {}), base_url="http://127.0.0.1") as client:
        files = {"image": Path(first).read_bytes(), "image_pair": Path(second).read_bytes()}
        served = client.post("/predict", files=files).json()
    assert [row["confidence"] for row in (flagged, from_file, served)] == pytest.approx([answer["confidence"]] * 3)
    assert lockstep.main(["report", "run"]) == 0
    shown = re.findall(r'<figure>\s*<img src="data:image/jpeg;base64,(.*?)"', Path("run/report.html").read_text())
    picture = Image.open(io.BytesIO(base64.b64decode(shown[-1])))
    sides = [torch.tensor(picture.getpixel((x, 128))).argmax() for x in (128, 392)]
    assert sides[0] != sides[1]


def test_nlvr2_is_read_as_it_is_published_and_its_sentence_counts(capsys):
    image_pairs.write_nlvr2("nlvr2", "train", 48)
    image_pairs.write_nlvr2("nlvr2", "dev", 6)
    with pytest.raises(framework.DataError, match=r"model=vilt(?s:.*)'sentence'"):
        framework.train(None, [*NLVR2, *CONV])
    with pytest.raises(framework.ConfigError, match="reads one image, and each sample has two"):
        framework.train(None, [*NLVR2, "model=late_fusion", *CONV, *WORDS])
    words = ["model=concat", "model.fusion=product", "model.size=32", *CONV, *WORDS]
    result = framework.train(None, [*NLVR2, *words, *LEARNING])
    assert result["test"]["accuracy"] == 1
    rows = printed(capsys, "infer", "run", "--file", "nlvr2/dev.json")
    assert [(row["id"], row["label"]) for row in rows[:2]] == [("dev-0-0-0", "True"), ("dev-0-0-1", "False")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "format"),
    [
        (["model=vilt", "model.name=null", f"model.config={{{VILT}}}"], "onnx"),
        (["dataset.columns.text=null", *CONV], "torch"),
        (
            [
                *("model=transformers", "model.model_class=ViltForImagesAndTextClassification", "model.name=null"),
                f"model.config={{model_type:vilt,image_size:16,{VILT}}}",
            ],
            "transformers",
        ),
    ],
)
def test_an_export_takes_both_images(words, format, capsys):
    image_pairs.write_nlvr2("nlvr2", "train", 12)
    image_pairs.write_nlvr2("nlvr2", "dev", 3)
    framework.train(None, [*NLVR2, *words, "training.max_updates=1"])
    assert lockstep.main(["export", "run", "--format", format, "--to", "exported"]) == 0
    assert "answers as predict does" in "".join(capsys.readouterr())
    if format != "transformers":
        assert "image_pair" in json.loads(Path("exported/preprocessing.json").read_bytes())["inputs"]


def test_an_image_stays_in_one_split_on_either_side_and_each_is_checked():
    scenes = list(image_pairs.scenes(30))
    rows = [{"left": one, "right": two, "label": yes} for first, second, yes in scenes for one, two in
            ((first, second), (second, first))]  # fmt: skip
    write_csv("rows.csv", rows)
    builder = prepared(train="rows.csv", **PAIRS)
    scenes_of = [{item["id"] // 2 for item in builder.load(split)} for split in ("train", "val", "test")]
    assert list(map(len, scenes_of)) == [24, 3, 3]
    write_csv("chain.csv", [row | {"right": rows[number - 1]["left"]} for number, row in enumerate(rows)])
    with pytest.raises(framework.DataError, match=r"dataset\.val(?s:.*)link 60 of its 60 rows"):
        prepared(train="chain.csv", **PAIRS)
    write_csv("broken.csv", [*rows[:2], rows[2] | {"right": "lost.png"}, rows[3] | {"right": ""}])
    with pytest.raises(framework.DataError, match=r"csv:5: its second image is empty(?s:.*)csv:4: lost\.png"):
        prepared(train="broken.csv", **PAIRS)


def test_both_images_get_the_same_augmentation():
    """https://github.com/deepinv/deepinv/issues/1003"""
    Image.effect_noise((32, 32), 60).save("noise.png")
    write_csv("rows.csv", [{"before": "noise.png", "after": "noise.png", "label": label} for label in "ab"])
    steps = framework.data.ImageProcessor(train=["RandomResizedCrop", "RandomHorizontalFlip"])
    items = list(
        prepared(train="rows.csv", image_processor=steps, val_fraction=0, test_fraction=0, **PAIRS).load("train")
    )
    assert all(torch.equal(item["image"], item["image_pair"]) for item in items)
    assert not torch.equal(items[0]["image"], items[1]["image"])


def test_the_training_images_of_nlvr2_may_lie_in_one_folder():
    """https://github.com/ericyinyzy/VLAttack/issues/5"""
    image_pairs.write_nlvr2("nlvr2", "train", 10)
    for path in list(Path("nlvr2/images/train").glob("*/*")):
        path.rename(path.parent.with_name(path.name))
    assert len(prepared(train="nlvr2/train.json", columns={"text": None}, **PAIRS).load("train")) == 16


def test_the_class_of_vilt_for_two_images_starts_from_a_checkpoint_for_one():
    """https://github.com/huggingface/transformers/issues/21233"""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViltConfig(vocab_size=9, image_size=16, patch_size=8, **sizes)
    transformers.ViltModel(config).save_pretrained("vilt")
    model = framework.models.TransformersModel("vilt", "ViltForImagesAndTextClassification", image_pairs=True)
    first, second = torch.randn(2, 3, 3, 16, 16)
    text = {"input_ids": torch.ones(3, 4).long(), "text_mask": torch.ones(3, 4).bool()}
    scores = [model(text | {"image": first, "image_pair": other})["scores"] for other in (first, second)]
    assert scores[0].shape == (3, 2)
    assert not torch.allclose(*scores)
