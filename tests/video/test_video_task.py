"""`task=video_classification`, from the files to the exports."""

import base64
import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import framework
from framework.cli import lockstep
from framework.data import Videos
from framework.errors import DataError
from framework.inference.server import inputs
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import runs
from tests.support.multimodal import write_csv
from tests.support.ranks import assert_finished, run_jobs
from tests.support.videos import DIRECTIONS, moving, write_directions, write_video

TASK = ["task=video_classification", "dataset.video_processor.size=32"]
TINY = [*TASK, "model.name=test_resnet", "model.pretrained=false", "dataset.video_processor.frames=4"]
CONV = [*TASK, "model=video_fusion", "model/video_encoder=conv", "model.video_encoder.motion_size=16"]
CONV += ["model.video_encoder.image_encoder.channels=[8,16]"]
ONCE = "training.max_updates=2"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("video")):
        write_directions("clips", 5)
        framework.train(None, [*TINY, ONCE, f"dataset.train={folder / 'clips'}", "env.save_dir=run"])
    return folder / "run", folder / "clips"


def printed(capsys, *words):
    capsys.readouterr()
    assert lockstep.main(list(map(str, words))) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_a_direction_is_learnt_from_several_frames_and_not_from_one():
    write_directions("train", 40)
    write_directions("val", 25, first_seed=1000)
    words = [*CONV, "dataset.train=train", "dataset.val=val", "training.max_epochs=6", "optimizer.lr=3e-3"]
    assert framework.train(None, words)["val"]["accuracy"] >= 0.95
    assert framework.train(None, [*words, "dataset.video_processor.frames=1"])["val"]["accuracy"] < 0.45


def test_all_bad_input_is_reported_at_once():
    write_directions("train", 2)
    write_directions("val", 1, first_seed=100)
    Path("train/up/cut.webm").write_bytes(write_video("whole.webm", moving("up", 50)).read_bytes()[:-300])
    Path("train/up/list.mp4").write_text("ffconcat version 1.0\nfile 0.mp4\n")
    write_video("val/sideways/0.mp4", moving("up", 51))
    shutil.copy("train/left/1.mp4", "val/left/copy.mp4")
    with pytest.raises(DataError) as refusal:
        framework.train(None, [*TINY, "dataset.train=train", "dataset.val=val"])
    for cause in (
        "have 4 problems",
        "train/up/cut.webm: it is cut short",
        "train/up/list.mp4: it is no MP4",
        "val/sideways/0.mp4: ",
        "val/left/copy.mp4: it is in val, and the same video is in train, at train/left/1.mp4",
    ):
        assert cause in str(refusal.value)


def test_a_folder_of_splits_and_one_of_classes_in_parts():
    def sizes(**arguments):
        dataset = Videos(data_dir="data", **arguments)
        dataset.prepare_data()
        return dataset.info()["classes"], [len(dataset.load(split) or ()) for split in ("train", "val", "test")]

    for number, folder in enumerate(("set/train", "set/val", "other")):
        write_directions(folder, 1, first_seed=10 * number)
    assert sizes(train="set", test="other") == (sorted(DIRECTIONS), [4, 4, 4])
    Path("set/train").rename("set/falls")
    Path("set/val").rename("set/walks")
    with pytest.raises(DataError, match=r"(?s)dataset.train: each of .* Set dataset.root=set with either"):
        sizes(train="set")
    assert sizes(root="set", train=".", val_fraction=0, test_fraction=0) == (["falls", "walks"], [8, 0, 0])


def test_segments_with_text_and_the_sound_track(capsys):
    rows = []
    for number in range(10):
        sound = np.sin(np.arange(32_000) * np.repeat([0.1, 0.5], 16_000))
        write_video(f"long/{number}.mp4", [*moving("left", number, 10), *moving("up", number, 10)], sound=sound)
        for start, end, label in (("0", "1,0", "left"), ("0:00:01", "2", "up")):
            rows.append({"File Name": f"long/{number}", "Start": start, "End": end, "text": "a square", "label": label})
    write_csv("parts.csv", rows)
    words = [*CONV, ONCE, "dataset.train=parts.csv", "model/text_encoder=bag_of_words", "model/audio_encoder=conv"]
    run = framework.train(None, [*words, "model.audio_encoder.channels=[8]"]).save_dir
    assert re.search(r"train 16\b.*val 2\b.*test 2\b", runs.log_of(run))
    model, found = framework.load_model(run), printed(capsys, "infer", run, "--file", "parts.csv")
    first, second = (model.predict(video=("long/0.mp4", start, start + 1), text="a square") for start in (0, 1))
    assert first["scores"] != second["scores"]
    assert [row["confidence"] for row in found[:2]] == pytest.approx([first["confidence"], second["confidence"]])
    write_csv("lost.csv", [rows[0] | {"End": ""}, *rows[1:]])
    with pytest.raises(DataError, match=r"lost.csv:2: it has only one of its segment's two times"):
        framework.train(None, [*TINY, "dataset.train=lost.csv"])
    write_csv("leak.csv", [row | {"split": "train" if number else "val"} for number, row in enumerate(rows)])
    with pytest.raises(DataError, match=r"leak.csv:2: it is in val, and the same video is in train, at leak.csv:3"):
        framework.train(None, [*TINY, "dataset.train=leak.csv"])


@pytest.mark.slow
def test_a_regression_of_clips_and_texts_in_a_model_for_images(trained):
    files = sorted(trained[1].glob("*/*.mp4"))
    write_csv("speeds.csv", [{"video": path, "text": "a square", "label": n / 7} for n, path in enumerate(files)])
    words = ["dataset=annotations", "dataset.train=speeds.csv", "model=late_fusion", "model/image_encoder=video"]
    words += ["model.image_encoder.name=test_resnet", "model.image_encoder.pretrained=false", "objective=regression"]
    words += ["dataset.video_processor={_target_:framework.data.VideoProcessor,size:32,frames:2}"]
    run = framework.train(None, [*words, "model/text_encoder=bag_of_words", ONCE])
    assert np.isfinite(framework.load_model(run.save_dir).predict(video=files[0], text="a square")["prediction"])


def test_infer_and_the_server_answer_as_predict_does(trained, capsys, monkeypatch):
    run, path = trained[0], trained[1] / "up" / "0.mp4"
    expected = (model := framework.load_model(run)).predict(video=path)
    assert expected["label"] in DIRECTIONS
    assert printed(capsys, "infer", run, "--video", path)[0]["confidence"] == pytest.approx(expected["confidence"])
    with TestClient(create_app(model, 4, Limits(), {}), base_url="http://127.0.0.1") as client:
        encoded = base64.b64encode(content := path.read_bytes()).decode()
        for request in ({"files": {"video": content}}, {"json": {"video": encoded}}):
            assert client.post("/predict", **request).json()["scores"] == pytest.approx(expected["scores"])
        for upload in (f"ffconcat version 1.0\nfile {path}\n".encode(), content[:-50]):
            refused = client.post("/predict", files={"video": upload})
            assert (refused.status_code, "cannot be read as a video" in refused.text) == (400, True)
        for value in (str(path), [str(path), 0, 1], None):
            assert client.post("/predict", json={"video": value}).status_code == 400
        monkeypatch.setattr(inputs, "_MOST_VIDEO_PIXELS", 15 * 32 * 32)
        assert client.post("/predict", files={"video": content}).status_code == 413


def test_inspect_and_the_report_show_strips_of_frames(trained):
    assert lockstep.main(["inspect", *TINY, f"dataset.train={trained[1]}", "env.data_dir=data"]) == 0
    assert np.asarray(Image.open("data/inspect/train.png")).std() > 20
    assert lockstep.main(["report", str(trained[0]), "--to", "report.html"]) == 0
    assert Path("report.html").read_text().count("data:image/jpeg") == 2


@pytest.mark.slow
def test_the_onnx_export_answers_from_a_video_file(trained):
    assert lockstep.main(["export", str(trained[0]), "--format", "onnx", "--to", "onnx"]) == 0
    model, frames = framework.load_model(trained[0]), moving("left", 7, 21)
    turned = write_video("turned.mov", frames, times=np.arange(21) ** 2 * 10 + 500, turn={"degrees": 90})
    for path in (turned, write_video("b_frames.avi", frames, options={"bf": "2"})):
        done = subprocess.run([sys.executable, "onnx/example.py", path], capture_output=True, check=True)
        assert json.loads(done.stdout)["scores"] == pytest.approx(model.predict(video=path)["scores"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.ranks
def test_three_workers_end_with_the_bits_of_one(trained, tmp_path):
    words = [*TINY, f"dataset.train={trained[1]}", "training.max_epochs=2", "training.batch_size=7"]
    words += ["training.deterministic=true", "training.micro_batch_size=2"]
    words += ["dataset.video_processor.train=[RandomResizedCrop,{ColorJitter:{brightness:0.3}}]"]
    Path("config.yaml").write_text("{}")
    runs.train(tmp_path / "one", *words, config="config.yaml")
    assert_finished(run_jobs(tmp_path, 3, {"three": ["config=config.yaml", *words]})["three"])
    runs.assert_same_bits(tmp_path / "three", tmp_path / "one")


def test_the_clips_that_ucf101_cut_from_one_video_stay_in_one_split():
    for number in range(20):
        name = ("Left", "Right")[number % 2]
        write_video(f"ucf/{name}/v_{name}_g{number // 4:02}_c{number:02}.avi", moving("left", number, 2))
    (dataset := Videos(train="ucf", data_dir="data")).prepare_data()
    videos = [{own["id"].rpartition("_")[0] for own in dataset.load(split)} for split in ("train", "val", "test")]
    assert list(map(len, videos)) == [8, 1, 1]
