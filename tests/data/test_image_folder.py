import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import framework
from framework.data.processors.image_io import read_image
from framework.errors import DataError
from framework.utils.console import log
from tests.support import runs
from tests.support.generated import write_photos

SMALL = [
    "dataset.image_processor.size=32",
    "model.name=shufflenet_v2_x0_5",
    "training.max_updates=2",
    "training.batch_size=8",
]


def ids(builder, split):
    dataset = builder.load(split)
    return [dataset[index]["id"] for index in range(len(dataset))]


def test_held_out_splits_are_disjoint_sorted_and_cover_each_class(tmp_path):
    builder = framework.data.ImageFolder(write_photos(tmp_path / "photos", each=20), framework.data.ImageProcessor(8))
    splits = [ids(builder, split) for split in ("train", "val", "test")]
    assert [len(split) for split in splits] == [32, 4, 4]
    assert len(set().union(*splits)) == 40
    assert all(split == sorted(split) and {name.split("/")[0] for name in split} == {"blue", "red"} for split in splits)


def test_split_folders_in_any_case_with_clutter(tmp_path, caplog):
    caplog.set_level("INFO", log.name)
    for split in ("Train", "validation", "TEST"):
        write_photos(tmp_path / split, each=3)
    (tmp_path / "Train" / "red" / "0.png").rename(tmp_path / "Train" / "red" / "été.PNG")
    for name in (".DS_Store", "._1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "Train" / "red" / name).write_text("x")
    (tmp_path / "Train" / "red" / "loop").symlink_to(tmp_path)
    builder = framework.data.ImageFolder(tmp_path, framework.data.ImageProcessor(8))
    assert [len(builder.load(split)) for split in ("train", "val", "test")] == [6, 6, 6]
    builder.prepare_data()
    assert "not images of a known kind: 1 .txt." in caplog.text


def test_every_kind_of_image_comes_out_upright_in_three_channels(tmp_path):
    upright = Image.new("RGB", (16, 32), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    for mode, suffix in (("L", "jpg"), ("CMYK", "jpg"), ("P", "png")):
        upright.convert(mode).save(tmp_path / f"{mode}.{suffix}")
    Image.fromarray(np.where(np.asarray(upright.convert("L")), 65535, 300).astype(np.uint16)).save(
        tmp_path / "deep.png"
    )
    Image.merge("LA", [Image.new("L", (16, 32)), upright.convert("L").point(lambda value: 255 - value)]).save(
        tmp_path / "clear.png"
    )
    for path in tmp_path.iterdir():
        assert np.abs(np.asarray(read_image(path, "id"), int) - np.asarray(upright)).max() < 8, path


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda root: shutil.copy(root / "red" / "0.png", root), "0.png is in no class folder"),
        (
            lambda root: [path.write_bytes(path.read_bytes()[:200]) for path in root.rglob("3.png")],
            r"3\.png \(id \w+/3\.png\)",
        ),
    ],
)
def test_bad_folders_name_the_file(tmp_path, damage, words):
    damage(write_photos(tmp_path / "photos"))
    with pytest.raises(DataError, match=words):
        framework.train("image_folder", ["dataset.root=photos", *SMALL, "training.batch_size=32"])


def test_other_data_is_scored_with_the_classes_of_training_and_unlabelled_images_are_predicted(tmp_path):
    write_photos(tmp_path / "photos", classes=("blue", "green", "red"))
    trained = framework.train("image_folder", ["dataset.root=photos", *SMALL])
    write_photos(tmp_path / "reds" / "test", classes=["red"], each=5)
    (tmp_path / "new").mkdir()
    shutil.copytree(tmp_path / "reds" / "test" / "red", tmp_path / "new" / "test")
    scored = framework.train(trained.save_dir, ["run_type=test", "dataset.root=reds"])
    predicted = framework.train(trained.save_dir, ["run_type=predict", "dataset.root=new"])
    rows = runs.json_lines(predicted.save_dir / "predictions" / "test.jsonl")
    assert [row["id"] for row in rows] == [f"test/{number}.png" for number in range(5)]
    assert all(row["label"] == ["blue", "green", "red"][row["prediction"]] for row in rows)
    loss = torch.nn.functional.cross_entropy(torch.tensor([row["scores"] for row in rows]), torch.full([5], 2))
    assert scored["test"]["loss"] == pytest.approx(float(loss), abs=1e-5)


def test_pretrained_weights_are_kept_under_a_new_last_layer(tmp_path, monkeypatch):
    import torchvision

    source = torchvision.models.shufflenet_v2_x0_5()
    cached = (
        tmp_path / "hub" / "checkpoints" / torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url.rpartition("/")[2]
    )
    cached.parent.mkdir(parents=True)
    torch.save(source.state_dict(), cached)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network = framework.models.TorchvisionClassifier(3, "shufflenet_v2_x0_5", "DEFAULT").network
    assert torch.equal(network.conv1[0].weight, source.conv1[0].weight)
    assert network.fc.out_features == 3
