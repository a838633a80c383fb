"""Each family of detectors, beside its own library."""

from unittest import mock

import pytest
import torch
import transformers
from torchvision import models, ops
from torchvision.transforms.v2.functional import to_pil_image

from framework.tasks.detection.loss import DetectionLoss
from framework.tasks.detection.models.detector import Detector
from framework.tasks.detection.task import Detection
from tests.support import shapes

CLASSES = sorted(shapes.CLASSES)
OF_TORCHVISION = {
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"min_size": 64, "rpn_post_nms_top_n_train": 8, "box_score_thresh": 0},
    "ssdlite320_mobilenet_v3_large": {},
    "retinanet_resnet50_fpn": {"min_size": 48, "score_thresh": 0},
    "fcos_resnet50_fpn": {"min_size": 48, "score_thresh": 0},
}


def items_of(task, listed):
    items = []
    for number, (picture, objects) in enumerate(listed):
        torch.manual_seed(number)
        sample = {"image": picture, "objects": [{"box": box, "label": label} for label, box in objects]}
        items.append(task.encode(sample) | {"id": number})
    return items


def task_for(name, classes=CLASSES):
    return Detection(0, classes, Detector.data_needs(str(name))["image"].get("resize"))


def loss_of(model, task, *micro_batches):
    """Return the loss of an update that is made of these lists of items."""
    batches, total = [task.collate(items) for items in micro_batches], 0
    outputs = [model(batch) for batch in batches]
    for loss in (DetectionLoss(part, **model.loss_info) for part in ("class", "box")):
        total += sum(map(loss, outputs, batches)) / sum(map(loss.count, batches))
    return total


def assert_independent_of_micro_batches(model, task):
    items, found = items_of(task, shapes.scenes(4, empty=lambda number: number == 2)), []
    for cut in ([items], [items[:2], items[2:3], items[3:]]):
        model.train().zero_grad()
        (loss := loss_of(model, task, *cut)).backward()
        found.append(
            (loss.item(), torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None]))
        )
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-5)
    assert 0 <= (found[0][1] - found[1][1]).norm() < 1e-4 * found[0][1].norm()


def assert_is_rebuilt(model, batch, classes):
    again = Detector(classes, **model.export_arguments())
    again.load_state_dict(model.state_dict())
    torch.testing.assert_close(again.eval()(batch), model.eval()(batch))


@pytest.mark.parametrize(
    "family", [pytest.param(own, marks=() if own in ("detr", "rt_detr") else pytest.mark.slow) for own in shapes.TINY]
)
def test_a_family_of_transformers_computes_as_in_its_library(tmp_path, family):
    folder = str(shapes.save_detector(tmp_path, family))
    known, classes = ["kite", *CLASSES], sorted(["kite", *CLASSES])  # The dataset has another order than the model.
    model, task = Detector(classes, folder).eval(), task_for(folder, classes)
    listed = shapes.scenes(3, sizes=[(64, 96)])
    plain = transformers.AutoModelForObjectDetection.from_pretrained(folder).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    listed[1][1].clear()
    batch = task.collate(items := items_of(task, listed))
    inputs = processor([to_pil_image(own) for own in batch["images"]], return_tensors="pt")
    labels = [
        {
            "class_labels": torch.tensor([known.index(label) for label, _ in objects]).long(),
            "boxes": ops.box_convert(own["boxes"] / torch.tensor([64, 96] * 2), "xyxy", "cxcywh"),
        }
        for (_, objects), own in zip(listed, batch["targets"], strict=True)
    ]
    with torch.no_grad():
        output = plain(**inputs, labels=labels)
        if family != "d_fine":  # One of its losses is no sum over the images.
            assert loss_of(model, task, items[:1], items[1:]) == pytest.approx(output.loss.item(), rel=1e-4)
        found = task.decode(model(batch := {key: batch[key] for key in ("images", "size", "id")}), batch)["objects"]
    for ours, theirs in zip(found, processor.post_process_object_detection(output, 0, [(96, 64)] * 3), strict=True):
        order = theirs["scores"].argsort(descending=True)
        assert [own["score"] for own in ours] == pytest.approx(theirs["scores"][order].tolist(), abs=1e-4)
        assert ours[0]["label"] == known[theirs["labels"][order[0]]]
        assert ours[0]["box"] == pytest.approx(ops.clip_boxes_to_image(theirs["boxes"], (96, 64))[order[0]], abs=0.02)

    with torch.no_grad():  # A class that the dataset lacks is left out, and changes no other's score.
        fewer = task_for(folder).decode(Detector(CLASSES, folder).eval()(batch), batch)["objects"]
    assert fewer == [[own for own in objects if own["label"] != "kite"] for objects in found]

    grown = Detector([*CLASSES, "star"], folder)
    assert grown.export_arguments()["trained"]["labels"] == ["kite", *CLASSES, "star"]
    assert_independent_of_micro_batches(grown, task_for(folder, [*CLASSES, "star"]))
    assert_is_rebuilt(grown, batch, [*CLASSES, "star"])


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_TORCHVISION)
def test_a_detector_of_torchvision_keeps_its_classes_and_ignores_its_neighbours(name):
    options, known = OF_TORCHVISION[name], models.get_model_weights(name).DEFAULT.meta["categories"]
    torch.manual_seed(0)
    plain = models.get_model(name, weights_backbone=None, num_classes=len(known), **options)
    picture, _ = shapes.scenes(1)[0]
    task = task_for(name, classes := sorted(set(known) - {"__background__", "N/A"}))
    batch = task.collate(items_of(task, [(picture, [])]))
    with torch.no_grad():
        for layer in plain.modules():
            layer.momentum = 1.0  # One pass gives BatchNorm the statistics that keep random weights in range.
        target = {"boxes": torch.tensor([[4.0, 4, 30, 30]]), "labels": torch.tensor([1])}
        plain([batch["images"][0] / 255, torch.rand(3, 48, 64)], [target] * 2)
        (theirs,) = plain.eval()([batch["images"][0] / 255])
    with mock.patch.object(type(models.get_model_weights(name).DEFAULT), "get_state_dict") as download:
        download.return_value = plain.state_dict()
        model = Detector(classes, name, config=options).eval()
        grown = Detector(["cat", *CLASSES], name, config=options)
    with torch.no_grad():
        (ours,) = task.decode(model(batch), batch)["objects"]
    named = [row for row, label in enumerate(theirs["labels"]) if known[label] in classes]
    assert ours[0]["score"] == pytest.approx(theirs["scores"][named[0]].item(), abs=1e-3)
    assert ours[0]["label"] == known[theirs["labels"][named[0]]]
    assert ours[0]["box"] == pytest.approx(theirs["boxes"][named[0]].tolist(), abs=0.1)

    last = [key for key in plain.state_dict() if "cls_" in key or "classification_head" in key][-1]
    before, after = plain.state_dict()[last], grown.detector.network.state_dict()[last]
    assert torch.equal(before.view(-1, len(known)), after.view(-1, len(known) + 3)[:, :-3])
    assert_independent_of_micro_batches(grown, task_for(name, ["cat", *CLASSES]))
    assert_is_rebuilt(grown, batch, ["cat", *CLASSES])


def test_a_family_whose_loss_depends_on_the_workers_is_refused():
    with pytest.raises(ValueError, match=r"of the type lw_detr\. Lockstep can keep a loss independent"):
        Detector.data_needs(config={"model_type": "lw_detr"})
    with pytest.raises(ValueError, match="no detector of boxes alone 'maskrcnn_resnet50_fpn'"):
        Detector.data_needs("maskrcnn_resnet50_fpn")
