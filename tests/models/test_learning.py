"""Every model learns a task that needs both modalities, and its exported copy predicts the same."""

import shutil

import pytest
import torch

import framework
from framework.config import projects
from tests.support import runs
from tests.support.multimodal import BERT, CONV, REGIONS, TINY, WORDS, shop, write_coco, write_shop

pytestmark = pytest.mark.slow

TRAINING = ["optimizer.lr=4e-3", "training.max_epochs=12", "training.evaluation_interval=1000", "loggers=null"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    return folder, {row["id"]: row for row in write_shop(folder)}


def test_no_shipped_model_is_left_out():
    tested_elsewhere = {"mlp", "convnet", "torchvision", "gan", "causal_lm", "seq2seq", "image_to_text"}
    tested_elsewhere |= {"tabular", "audio_only", "video", "video_fusion"}
    shipped = projects.group_options("model", projects.search_path([])).keys() - tested_elsewhere
    assert {words[0].removeprefix("model=") for words in TINY.values()} == shipped


@pytest.mark.parametrize("name", TINY)
def test_a_model_learns_and_predicts_the_same_after_export(data, tmp_path, name):
    folder, rows = data
    trained = framework.train(None, [*shop(folder), *TINY[name], *TRAINING])
    accuracy = trained["test"]["accuracy"]
    assert 0.35 < accuracy < 0.6 if name.endswith("_only") else accuracy >= 0.9

    framework.train(trained.save_dir, ["run_type=predict"])
    written = runs.json_lines(trained.save_dir / "predictions" / "test.jsonl")
    shutil.move(trained.save_dir / "model", tmp_path / "copy")
    model = framework.load_model(tmp_path / "copy")
    inputs = {"text"} if name != "image_only" else set()
    if name != "text_only":
        inputs |= {"features" if REGIONS[0] in TINY[name] or name == "transformers" else "image"}
    # One at a time, so each is padded otherwise than it was in its batch.
    for row in written[:12]:
        photo = folder / "photos" / rows[row["id"]]["photo"]
        features = folder / "features" / f"{photo.stem}.npz"
        sample = {"image": photo, "features": features, "text": rows[row["id"]]["title"]}
        again = model.predict(**{key: sample[key] for key in inputs})
        assert again["label"] == row["label"]
        torch.testing.assert_close(again["scores"], row["scores"], atol=1e-4, rtol=0)
    long = {key: sample[key] for key in inputs} | ({"text": "very " * 40} if "text" in inputs else {})
    padded = model.predict_batch([{key: sample[key] for key in inputs}, long])[0]
    torch.testing.assert_close(padded["scores"], again["scores"], atol=1e-4, rtol=0)


COCO = ["dataset=coco_captions", "dataset.root=coco", "dataset.image_processor.size=16", "dataset.val_fraction=0"]


def test_a_dual_encoder_retrieves_and_embeds_either_input_alone(tmp_path):
    write_coco(tmp_path / "coco", images=48)
    words = [*COCO, "model=dual_encoder", "objective=contrastive", "model.size=16", *CONV, *WORDS, *TRAINING]
    trained = framework.train(None, [*words, "training.batch_size=16"])
    assert trained["test"]["recall/text_to_image@1"] >= 0.9
    assert trained["test"]["recall/image_to_text@1"] >= 0.9
    model, red = framework.load_model(trained.save_dir), tmp_path / "coco" / "val2017" / "000000002001.jpg"
    image, text = model.predict(image=red)["image_embeds"], model.predict(text="Something red")["text_embeds"]
    similarity = model.predict(image=red, text="Something red")["similarity"]
    assert similarity == pytest.approx(float(torch.tensor(image) @ torch.tensor(text)), abs=1e-5)
    assert similarity > model.predict(image=red, text="Something blue")["similarity"]


def test_pretraining_learns_words_and_matching_and_hands_its_vocabulary_on(tmp_path):
    write_coco(tmp_path / "coco", images=96)
    model = ["model=vilbert", "model.size=32", "model.layers=1", "model.attention_heads=2", *CONV, *BERT]
    words = [*COCO, *model, "objective=pretraining", *TRAINING, "training.max_epochs=50", "model.dropout=0"]
    words += ["optimizer.lr=3e-3", "scheduler=warmup_linear", "scheduler.warmup_updates=20", "training.clip_norm=1"]
    first = framework.train(None, [*words, "dataset.test=train2017"])
    assert (
        first["test"]["matching"] >= 0.7
    )  # Chance is 0.5. Some captions hide the colour, and some others name it too.
    assert first["test"]["words"] >= 0.7  # Of 13.

    write_shop(tmp_path / "shop", count=16)
    tuning = [f"checkpoint.init_from={first.save_dir}", "checkpoint.init_mapping={text_encoder:text_encoder}"]
    second = framework.train(None, [*shop("shop"), *model, *tuning, "training.max_updates=1"])
    assert framework.load_model(second.save_dir).info["words"] == framework.load_model(first.save_dir).info["words"]
