"""From a folder of masks to a served and exported model."""

import base64
import gc
import io
import json
import runpy
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import framework
from framework.cli import lockstep
from tests.support import runs
from tests.support.masks import TINY, save, scene, write_masks
from tests.support.processes import BIN, free_port, wait_until
from tests.support.ranks import assert_finished, run_jobs

NAMES = ["background", "red", "blue"]
SHAPES = [(24, 32), (18, 20), (50, 75)]  # They fill a tile, are padded, and are cut.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def of_many_sizes(number):
        picture, classes = scene(number, SHAPES[number % 3])
        classes[:2] = 255
        return picture, classes

    with chdir(folder := tmp_path_factory.mktemp("masks")):
        write_masks("set", 30, scene=of_many_sizes)
        data = [f"dataset.train={folder}/set", "dataset.ignore=255", "dataset.classes=[background,red,blue]"]
        short = ["training.max_updates=60", "optimizer.lr=0.03", "training.evaluation_interval=60"]
        framework.train(
            None, [*TINY, *data, *short, "dataset.size=[24,32]", "dataset.test_fraction=0.3", "env.save_dir=run"]
        )
    return folder / "run"


def test_the_metrics_are_those_of_the_predicted_files_at_each_images_own_size(run):
    framework.train(run / "config.yaml", ["run_type=predict"])
    rows, model, true, predicted = runs.json_lines(run / "predictions/test.jsonl"), framework.load_model(run), [], []
    for row in rows:
        mask = np.asarray(Image.open(run / "predictions" / row["mask"]))
        given = np.asarray(Image.open(run.parent / "set" / row["id"].replace("images", "masks")))
        assert np.array_equal(Image.open(run / "predictions" / row["true_mask"]), given)
        assert np.array_equal(model.predict(image=run.parent / "set" / row["id"])["mask"], mask)
        true, predicted = true + given[given != 255].tolist(), predicted + mask[given != 255].tolist()
    assert {Image.open(run / "predictions" / row["mask"]).size[::-1] for row in rows} == set(SHAPES)
    ious, result = jaccard_score(true, predicted, average=None), runs.result(run)["test"]
    assert [result[f"iou/{name}"] for name in NAMES] == pytest.approx(ious)
    assert 0.8 < result["miou"] == pytest.approx(ious.mean())


def test_the_report_and_inspect_draw_the_masks(run, capsys):
    assert lockstep.main(["report", str(run)]) == 0
    assert (run / "report.html").read_text().count("data:image/jpeg") == 3
    assert lockstep.main(["inspect", f"config={run}/config.yaml", "env.data_dir=cache"]) == 0
    assert "0 is background, 1 is red, 2 is blue, 255 is ignored" in capsys.readouterr().out
    assert Image.open("cache/inspect/train.png").width > 500


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (17, 16), (5, 100), (61, 43)])
def test_tiles_give_each_pixel_one_target_and_put_its_scores_back_in_place(shape):
    legend = {"classes": NAMES, "numbers": {"0": 0, "1": 1, "2": 2}}
    task = framework.tasks.Segmentation(legend, {"size": [16, 16]})
    classes = np.random.default_rng(0).integers(3, size=shape, dtype=np.uint8)
    save(classes, "mask.png")
    image = Image.fromarray(np.eye(3, dtype=np.uint8)[classes] * 255)
    batch = task.collate([task.encode({"image": image, "mask": Path("mask.png"), "mask_contents": {"turn": None}})] * 2)
    scored = batch["targets"] != -100
    assert scored.sum() == 2 * classes.size
    assert torch.equal(batch["image"].argmax(1)[scored], batch["targets"][scored].long())
    with mock.patch("framework.tasks.segmentation.tiling._SCORES_AT_ONCE", 2 * classes.size):
        assert all(np.array_equal(mask, classes) for mask in task.decode({"scores": batch["image"]}, batch)["mask"])


def test_the_losses_are_sums_over_samples_and_leave_out_ignored_pixels():
    torch.manual_seed(0)
    scores, targets = torch.randn(3, 3, 3, 3, requires_grad=True), torch.randint(3, (3, 3, 3), dtype=torch.int16)
    targets[0], targets[1], targets[2, 0] = -100, 0, -100
    dice, entropy = framework.losses.Dice(3, smoothing=0), framework.losses.PixelCrossEntropy()
    kept, probabilities = targets != -100, scores.softmax(1)
    pairs = [(probabilities[n, c][kept[n]], targets[n][kept[n]] == c) for n in range(3) for c in range(3)]
    by_hand = [1 - 2 * (own * true).sum() / (own.sum() + true.sum()) for own, true in pairs if true.any()]
    for loss, mean in (
        (dice, sum(by_hand) / len(by_hand)),
        (entropy, torch.nn.functional.cross_entropy(scores, targets.long())),
    ):
        parts = [({"scores": scores[n : n + 1]}, {"targets": targets[n : n + 1]}) for n in range(3)]
        total = sum(loss(*own) for own in parts) / sum(loss.count(batch) for _, batch in parts)
        assert torch.allclose(total, mean)
        assert not torch.autograd.grad(total, scores)[0][0].any()


class CountsWhatIsKept:
    """It counts the pictures that are alive when the last micro-batch has been merged, and their pixels."""

    output_key = "mask"

    def reset(self):
        pass

    def update(self, masks):
        pass

    def compute(self):
        return sum(own.width * own.height for own in gc.get_objects() if type(own) is Image.Image)


def test_an_evaluation_keeps_no_more_of_ten_times_the_images(run):
    kept = []
    for count in (16, 160):
        write_masks(f"set{count}", count, scene=lambda number: scene(1000 + number))
        words = [f"dataset.test={Path.cwd()}/set{count}", f"metrics.kept._target_={__name__}.CountsWhatIsKept"]
        gc.collect()
        kept.append(framework.train(run / "config.yaml", ["run_type=test", *words])["test"]["kept"])
    assert 0 < kept[1] < 1.5 * kept[0]


@pytest.mark.slow
def test_infer_the_server_and_the_onnx_example_give_the_mask_of_predict(run, start, capsys):
    def unpacked(text):
        return Image.open(io.BytesIO(base64.b64decode(json.loads(text)["mask"].partition(",")[2])))

    (exif := Image.Exif())[274] = 6
    save(scene(99, (70, 45))[0], "photo.jpg", exif=exif)
    expected = framework.load_model(run).predict(image="photo.jpg")["mask"]
    assert expected.size == (70, 45)
    assert len(np.unique(expected)) == 3
    assert lockstep.main(["infer", str(run), "--image=photo.jpg"]) == 0
    assert np.array_equal(unpacked(capsys.readouterr().out), expected)

    assert lockstep.main(["export", str(run), "--format=onnx", "--to=onnx"]) == 0
    with mock.patch.object(sys, "argv", ["example.py", "photo.jpg", "mask.png"]):
        runpy.run_path("onnx/example.py", run_name="__main__")
    assert np.array_equal(Image.open("mask.png"), expected)

    server = start(BIN / "lockstep", "serve", run, f"--port={(port := free_port())}")
    wait_until(lambda: "Serving" in server.output, explain=lambda: server.output)
    Image.new("1", (8000, 8000)).save("huge.png")
    answers = [
        start("curl", "-s", "-F", f"image=@{name}", f"http://127.0.0.1:{port}/predict").expect(0)
        for name in ("photo.jpg", "huge.png")
    ]
    assert np.array_equal(unpacked(answers[0]), expected)
    assert "Send it in parts" in answers[1]


@pytest.mark.slow
@pytest.mark.ranks
def test_one_and_three_workers_give_the_same_weights_and_metrics(tmp_path):
    def some_empty(number):  # In their order, the third worker's have no object, or only ignored pixels.
        picture, classes = scene(number, SHAPES[number % 3], is_empty=number % 3 == 2)
        return picture, classes + np.uint8(255 * (number == 5))

    write_masks("train", 9, scene=some_empty)
    write_masks("val", 7, scene=lambda number: some_empty(number + 9))
    Path("masks.yaml").write_text("defaults: [task: segmentation]\n")
    words = [*TINY[1:], "dataset={train:train,val:val,ignore:255,size:32}", "training.max_updates=4"]
    words += ["training.sampling=sequential", "training.batch_size=3", "optimizer=sgd", "optimizer.lr=0.1"]
    jobs = {"exact": [*words, "training.deterministic=true"], "usual": words}
    outcomes = run_jobs(tmp_path, 3, {name: ["config=masks.yaml", *own] for name, own in jobs.items()})
    for name, own in jobs.items():
        assert_finished(outcomes[name])
        framework.train("masks.yaml", [*own, f"env.save_dir={name}-alone"])
    runs.assert_same_bits("exact", "exact-alone")
    assert runs.gap("usual", "usual-alone") < 1e-5
    assert runs.result("usual")["val"] == pytest.approx(runs.result("usual-alone")["val"], abs=1e-3)


def test_a_mixture_needs_the_same_classes_in_each_part():
    write_masks("one"), write_masks("two", scene=lambda number: scene(number + 50))

    def train(classes):
        first, second = (
            f"{{_target_:framework.data.Masks,train:{name},classes:{own}}}"
            for name, own in (("one", "[ground,red,blue]"), ("two", classes))
        )
        mixture = f"dataset={{_target_:framework.data.Mixture,datasets:{{one:{first},two:{second}}}}}"
        words = [word for word in TINY if not word.startswith("dataset.")]
        return framework.train(None, [*words, mixture, "training.max_updates=1"])

    with pytest.raises(framework.ConfigError, match="every part needs the same classes"):
        train("[ground,blue,red]")
    assert runs.status(train("[ground,red,blue]").save_dir)["state"] == "finished"
