"""VQA v2, COCO, Hateful Memes, easy-VQA and Hugging Face's datasets, on made-up records in their layouts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import framework
from tests.support import runs
from tests.support.multimodal import TINY, contents, paint, prepared, write_coco, write_memes, write_vqa

SMALL = [*TINY["cnn_lstm"], "dataset.image_processor.size=16", "loggers=null"]


def test_vqa_trains_on_soft_targets_and_writes_the_challenges_file():
    write_vqa("vqa")
    words = ["dataset=vqa2", "dataset.root=vqa", "objective=vqa", "optimizer.lr=1e-2", "training.max_updates=25"]
    trained = framework.train(None, [*words, *SMALL, "training.evaluation_interval=99"])
    assert trained.keys() == {"val"}
    assert trained["val"]["vqa_accuracy"] == 1
    framework.train(trained.save_dir, ["run_type=predict", "prediction.format=vqa"])
    answers = json.loads((trained.save_dir / "predictions" / "test.vqa.json").read_text())
    assert answers == [{"question_id": n * 1000, "answer": ("blue", "red")[n % 2]} for n in range(300, 316)]
    data = prepared(framework.data.VQA2, root="vqa", model_needs={"text": {}})
    assert data.info()["classes"] == ["blue", "dark", "red"]
    assert data.load("val")[0]["targets"].tolist() == pytest.approx([1, 0.3, 0])


def test_a_missing_or_foreign_official_file_is_named():
    write_vqa("vqa")
    Path("vqa/v2_mscoco_val2014_annotations.json").unlink()
    Path("vqa/v2_OpenEnded_mscoco_test2015_questions.json").write_text("{}")
    with pytest.raises(framework.DataError, match=r"(?s)val2014_annotations.json: No such.*it lacks 'questions'"):
        prepared(framework.data.VQA2, root="vqa")


def test_a_mismatched_caption_is_of_another_image_in_the_same_split():
    write_coco("coco", images=8)
    torch.manual_seed(0)
    plain, mixed = (
        contents(
            prepared(framework.data.COCOCaptions, root="coco", val_fraction=0.25, model_needs={"text": {}}, mismatch=p)
        )
        for p in (0, 0.5)
    )
    assert [item["id"] for item in plain["test"]] == list(range(4000, 4016))
    for split, items in mixed.items():
        images = {item["text"]: item["image_id"] for item in plain[split]}
        assert [item["targets"] for item in items] == [images[item["text"]] == item["image_id"] for item in items]
    assert {item["targets"] for item in mixed["train"]} == {0, 1}


def test_hateful_memes_as_distributed():
    from sklearn.metrics import f1_score, roc_auc_score

    write_memes("memes")
    trained = framework.train("hateful_memes", ["dataset.root=memes", *SMALL, "training.max_updates=2", "metrics=f1"])
    assert trained.keys() == {"val"}
    framework.train(trained.save_dir, ["run_type=predict", "prediction.split=val"])
    rows, given = (
        runs.json_lines(trained.save_dir / "predictions" / "val.jsonl"),
        runs.json_lines("memes/dev_seen.jsonl"),
    )
    assert [row["id"] for row in rows] == [row["id"] for row in given]
    labels = [row["label"] for row in given]
    assert trained["val"]["roc_auc"] == pytest.approx(
        roc_auc_score(labels, [np.diff(row["scores"])[0] for row in rows])
    )
    assert trained["val"]["f1"] == pytest.approx(f1_score(labels, [row["prediction"] for row in rows], average="macro"))


def test_easy_vqa_keeps_its_test_split_whole():
    data = prepared(framework.data.EasyVQA, model_needs={"text": {}})
    train, val, test = (data.load(split) for split in ("train", "val", "test"))
    assert (len(train) + len(val), len(test), data.info()["num_classes"]) == (38_575, 9_673, 13)


@pytest.mark.parametrize("form", ["parquet", "save_to_disk"])
def test_a_hugging_face_dataset_keeps_its_class_numbers_and_embedded_images(form):
    import datasets

    for colour in ("red", "blue"):
        paint(Path(f"{colour}.png"), colour, np.random.default_rng(0))
    features = {
        "img": datasets.Image(),
        "question": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["z", "a"]),
    }
    images = [{"bytes": Path(f"{colour}.png").read_bytes(), "path": None} for colour in ("red", "blue")]
    splits = {
        split: datasets.Dataset.from_dict(
            {"img": images, "question": ["x", "y"], "label": labels}, datasets.Features(features)
        )
        for split, labels in (("train", [0, 1]), ("test", [-1, -1]))
    }
    if form == "save_to_disk":
        datasets.DatasetDict(splits).save_to_disk("set")
    for split in splits if form == "parquet" else ():
        splits[split].to_parquet(f"set/{split}.parquet")
    process = framework.data.ImageProcessor(4)
    data = prepared(framework.data.HuggingFace, name="set", test="test", val_fraction=0, image_processor=process)
    found = contents(data)
    assert data.info()["classes"] == ["z", "a"]
    assert [[item.get("targets") for item in items] for items in found.values()] == [[0, 1], [None, None]]
    assert found["test"][1]["image"] == process("blue.png")["image"].tolist()
    with pytest.raises(framework.ConfigError, match=r"'set' cannot be loaded.*valid"):
        prepared(framework.data.HuggingFace, name="set", val="valid")
