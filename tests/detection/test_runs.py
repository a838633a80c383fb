"""Whole runs of task=detection, beside pycocotools and transformers."""

import contextlib
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.tasks.detection.metric import MeanAveragePrecision
from framework.tasks.detection.task import Detection
from tests.support import ranks, runs, shapes

RCNN = [
    "model.name=fasterrcnn_mobilenet_v3_large_320_fpn",
    "model.pretrained=false",
    "model.config={min_size:64,rpn_post_nms_top_n_train:8,rpn_post_nms_top_n_test:8}",
    "model.config.rpn_score_thresh=0",
    "model.config.box_score_thresh=0",
]
SHORT = ["training.max_updates=2", "training.batch_size=3", "training.micro_batch_size=3", "loggers.tensorboard=null"]


def train(folder, *words):
    return framework.train(None, ["task=detection", f"env.save_dir={folder}", *words])


def by_pycocotools(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[:2].tolist()


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return shapes.save_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, detector):
    folder = tmp_path_factory.mktemp("detection")
    shapes.write_coco(folder / "train.json", shapes.scenes(8))
    shapes.write_coco(folder / "test.json", shapes.scenes(5, 1), ids={"triangle": 1, "square": 40, "circle": 2})
    data = [f"dataset.train={folder / 'train.json'}", f"dataset.test={folder / 'test.json'}"]
    result = train(folder / "run", *data, f"model.name={detector}", "dataset.task.threshold=0.05", *SHORT[:3])
    return folder, result


def test_the_metric_equals_pycocotools_with_crowds_and_keeps_a_few_bytes_a_box(tmp_path):
    draw, task, classes = np.random.default_rng(0), Detection(0, sorted(shapes.CLASSES)), sorted(shapes.CLASSES)
    listed = shapes.scenes(30, sizes=[(64, 48)])
    path = shapes.write_coco(tmp_path / "objects.json", listed)
    content = json.loads(path.read_text())
    for own in content["annotations"][::4]:
        own["iscrowd"] = 1
    path.write_text(json.dumps(content))
    crowds, results = iter(own["iscrowd"] for own in content["annotations"]), []
    metrics, scratch = ([MeanAveragePrecision(iou) for iou in (None, 0.5)] for _ in range(2))
    for number, (picture, objects) in enumerate(listed):
        true = [{"box": box, "label": label} | ({"crowd": True} if next(crowds) else {}) for label, box in objects]
        batch = task.collate([task.encode({"image": picture, "objects": true}) | {"id": 100 + number}])
        near = [objects[row % len(objects)] if objects else ("circle", [9, 9, 30, 30]) for row in range(130)]
        count = 130 if number < 3 else 6  # Only 100 of a class count.
        boxes = np.sort((np.array([box for _, box in near]) + draw.normal(0, 1.5, (130, 4))).reshape(-1, 2, 2), 1)
        labels = [classes.index(label) if draw.random() < 0.9 else draw.integers(3) for label, _ in near]
        rows = (boxes.reshape(-1, 4) / (picture.size * 2), draw.random(130).astype("f4"), np.array(labels))
        output = [torch.tensor(own[None, :count]) for own in rows]
        decoded = task.decode(
            dict(zip(metrics[0].output_key, output, strict=True)), batch | {"category_ids": [shapes.CATEGORY_IDS]}
        )
        results += decoded["coco_results"][0]
        for metric, own in zip(metrics, scratch, strict=True):
            own.reset(), own.update(output, batch["targets"]), metric.merge(own.state())
    expected = by_pycocotools(path, results)
    assert 0.1 < expected[0] < expected[1] < 0.9
    assert [own.compute() for own in metrics] == pytest.approx(expected, abs=1e-9)
    assert len(pickle.dumps(metrics[0])) < 20 * len(results) + 1000


def test_a_difficult_object_is_neither_missed_nor_false():
    true = [{"box": [0, 0, 9, 9], "label": "a", "difficult": True}, {"box": [20, 20, 29, 29], "label": "a"}]
    found = [{"box": [0, 0, 9, 9], "label": "a", "score": 0.9}, {"box": [20, 20, 29, 29], "label": "b", "score": 0.8}]
    shown = Detection().review({"objects": found, "true_objects": true}).shown
    assert shown == {"found": 0, "mistakes": "1 missed, 1 false"}
    assert Detection().review({"objects": [], "true_objects": true[:1]}).error == 0


def test_the_results_file_has_the_ids_of_the_split_that_is_predicted(trained):
    """github.com/endernewton/tf-faster-rcnn/issues/128: the splits number their categories differently."""
    folder, _ = trained
    framework.train(folder / "run" / "config.yaml", ["run_type=predict"])
    results = json.loads((folder / "run" / "predictions" / "test.coco.json").read_text())
    scores = [runs.result(folder / "run")["test"][name] for name in ("map", "map_50")]
    assert by_pycocotools(folder / "test.json", results) == pytest.approx(scores, abs=1e-9)
    row = runs.json_lines(folder / "run" / "predictions" / "test.jsonl")[0]
    assert list(row) == ["id", "objects", "true_objects"]
    assert results[0]["image_id"] == row["id"] == 100
    assert results[0]["category_id"] == {"triangle": 1, "square": 40, "circle": 2}[row["objects"][0]["label"]]
    (found,) = framework.load_model(folder / "run").predict(image=folder / "test" / "0000.png").values()
    assert [own["box"] for own in found] == [pytest.approx(own["box"], abs=0.02) for own in row["objects"]]


def test_infer_the_server_inspect_and_the_report_show_the_objects(trained, capsys):
    folder, _ = trained
    assert lockstep.main(["infer", str(folder / "run"), "--image", str(folder / "test" / "0000.png")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["objects"][0]) == ["box", "label", "score"]
    app = create_app(framework.load_model(folder / "run"), 4, Limits(max_mb=1), {})
    with TestClient(app, base_url="http://127.0.0.1") as client:
        assert client.post("/predict", files={"image": (folder / "test" / "0000.png").read_bytes()}).json() == printed
    assert lockstep.main(["inspect", f"config={folder / 'run' / 'config.yaml'}"]) == 0
    assert ".png" in "".join(capsys.readouterr().out.split())
    assert lockstep.main(["report", str(folder / "run")]) == 0
    assert "missed" in (folder / "run" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["detr", "torchvision"])
def test_the_onnx_export_gives_the_boxes_of_predict(tmp_path, trained, family):
    folder, _ = trained
    run = folder / "run" if family == "detr" else tmp_path / "run"
    if family != "detr":
        train(run, f"dataset.train={folder / 'train.json'}", "dataset.task.threshold=0", *RCNN, *SHORT)
    assert lockstep.main(["export", str(run), "--format", "onnx", "--to", str(tmp_path / "onnx")]) == 0
    image = folder / "test" / "0001.png"
    printed = subprocess.check_output([sys.executable, tmp_path / "onnx" / "example.py", image], timeout=120)
    found, expected = json.loads(printed)["objects"], framework.load_model(run).predict(image=image)["objects"]
    assert len(found) == len(expected) > 0
    assert [own["label"] for own in found] == [own["label"] for own in expected]
    assert [own["box"] for own in found] == [pytest.approx(own["box"], abs=0.05) for own in expected]


@pytest.mark.slow
@pytest.mark.ranks
def test_three_workers_give_the_weights_of_one_where_a_rank_has_no_object(tmp_path, detector):
    # An update is the whole set, and only two of its images have objects. So one rank's two images have none.
    path = shapes.write_coco(tmp_path / "train.json", shapes.scenes(6, empty=lambda number: number > 1))
    held = shapes.write_coco(tmp_path / "val.json", shapes.scenes(5, 1))
    common = ["task=detection", f"dataset.train={path}", f"dataset.val={held}", "training.batch_size=6"]
    common += ["training.max_updates=2", "optimizer=sgd", "optimizer.lr=0.01", "loggers.tensorboard=null"]
    jobs = {
        "detr": [*common, f"model.name={detector}"],
        "rt_detr": [*common, f"model.name={shapes.save_detector(tmp_path / 'model', 'rt_detr')}"],
        "rcnn": [*common, *RCNN],
        "exact": [*common, f"model.name={detector}", "training.deterministic=true"],
    }
    (tmp_path / "empty.yaml").write_text("{}")
    sharded = {"sharded": [*jobs["detr"], "backend=fsdp", "backend.shard_modules=[DetrDecoderLayer]"]}
    outcomes = ranks.run_jobs(
        tmp_path, 3, {name: [f"config={tmp_path / 'empty.yaml'}", *own] for name, own in (jobs | sharded).items()}
    )
    assert [(own["code"], "backend.shard_modules" in own["error"]) for own in outcomes["sharded"]] == [(2, True)] * 3
    for name, words in jobs.items():
        ranks.assert_finished(outcomes[name])
        train(alone := tmp_path / f"{name}-alone", *words[1:])
        assert runs.gap(tmp_path / name, alone) < 1e-6, name
        runs.assert_same_history(tmp_path / name, alone)
    runs.assert_same_bits(tmp_path / "exact", tmp_path / "exact-alone")


@pytest.mark.hub
def test_a_baseline_of_detr_has_the_precision_of_a_plain_script(tmp_path):
    import transformers

    name, size = "facebook/detr-resnet-50", {"shortest_edge": 192, "longest_edge": 319}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    plain = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    listed, results, labels = [], [], plain.config.id2label
    for number, (picture, _) in enumerate(shapes.scenes(2, sizes=[(160, 120), (100, 140)])):
        with torch.no_grad():
            output = plain(**processor(picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, 0, [picture.size[::-1]])
        boxes = found["boxes"].clamp(torch.zeros(4), torch.tensor(picture.size * 2)).tolist()
        rows = sorted(zip(found["scores"].tolist(), found["labels"].tolist(), boxes, strict=True), reverse=True)
        # The pictures show nothing that DETR knows, so some of its own boxes serve as the truth.
        listed.append((picture, [(labels[label], box) for _, label, box in rows[1:12:5]]))
        for score, label, (left, top, right, bottom) in rows:
            bbox = [left, top, right - left, bottom - top]
            results.append({"image_id": 100 + number, "category_id": label, "bbox": bbox, "score": score})
    ids = {label: plain.config.label2id[label] for _, objects in listed for label, _ in objects}
    path = shapes.write_coco(tmp_path / "test.json", listed, ids=ids)
    scores = train(tmp_path / "run", f"dataset.test={path}", "run_type=test", "model.image_size=192", *SHORT[2:])[
        "test"
    ]
    expected = by_pycocotools(path, results)
    assert expected[0] > 0.1
    assert [scores["map"], scores["map_50"]] == pytest.approx(expected, abs=0.005)


def test_an_update_without_any_object_teaches_that(tmp_path):
    """github.com/Peterande/D-FINE/issues/154: the loss of an image that has no box."""
    path = shapes.write_coco(tmp_path / "train.json", shapes.scenes(2, empty=lambda number: number == 1))
    words = [
        f"dataset.train={path}",
        "dataset.val_fraction=0",
        "dataset.test_fraction=0",
        "training.early_stop.patience=null",
    ]
    words += [f"model.name={shapes.save_detector(tmp_path / 'model', 'd_fine')}", "training.batch_size=1", *SHORT[::3]]
    train(tmp_path / "run", *words, "training.log_interval=1")
    assert [0 < row["grad_norm"] < 1e9 for row in runs.history(tmp_path / "run")] == [True, True]


@pytest.mark.slow
def test_a_crop_leaves_no_box_without_area(tmp_path):
    """github.com/pytorch/vision/issues/2740: "All bounding boxes should have positive height and width"."""
    slivers = [("circle", [30, 10, 30.01, 40]), ("square", [0, 47.99, 64, 48]), ("square", [60, 0, 64, 4])]
    path = shapes.write_coco(tmp_path / "train.json", [(own, slivers) for own, _ in shapes.scenes(8, sizes=[(64, 48)])])
    steps = "dataset.augmentations=[{RandomRotation:{degrees:5}},{RandomResizedCrop:{size:24}},RandomIoUCrop]"
    assert train(tmp_path / "run", f"dataset.train={path}", steps, *RCNN, *SHORT)["test"]["num_samples"] == 1


def test_one_new_class_from_roboflow_replaces_the_pretrained_ones(tmp_path, detector):
    """github.com/roboflow/rf-detr/issues/48: a set of one class, whose file also lists a parent of that name."""
    listed = [(own, [("star", box) for _, box in objects]) for own, objects in shapes.scenes(8)]
    path = shapes.write_coco(tmp_path / "train" / "_annotations.coco.json", listed, tmp_path / "train", {"star": 1})
    content = json.loads(path.read_text())
    content["categories"] = [{"id": n, "name": "star", "supercategory": own} for n, own in enumerate(["none", "star"])]
    path.write_text(json.dumps(content))
    words = [f"dataset.train={tmp_path / 'train'}", f"model.name={detector}", "dataset.task.threshold=0", *SHORT]
    with pytest.raises(framework.ConfigError, match="the model has untrained weights"):
        train(tmp_path / "run", *words, "run_type=test")
    train(tmp_path / "run", *words)
    found = framework.load_model(tmp_path / "run").predict(image=Image.new("RGB", (900, 2)))["objects"]
    assert {own["label"] for own in found} == {"star"}


def test_a_model_with_its_classes_in_another_order_is_refused(trained, detector):
    words = [f"dataset.train={trained[0] / 'train.json'}", f"model.name={detector}", *SHORT]
    with pytest.raises(framework.ConfigError, match="its classes are not those of the dataset"):
        train("run", *words, "model.classes=[triangle,circle,square]")
