"""The task of detection: its samples, their augmentation, and what a prediction is."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat
from torch import nn

from framework.contracts import Batch, Column, Columns, Output, Review, Sample
from framework.tasks.common.shared_classes import check_classes
from framework.tasks.detection.drawing import draw_objects
from framework.tasks.detection.export import export_detector
from framework.tasks.detection.matching import FALSE, TRUE, Detections, Truth, detections_of, match
from framework.tasks.detection.models.detector import Detector
from framework.tasks.detection.resizing import resized

Objects = Sequence[Mapping[str, Any]]
_FLAGS = ("crowd", "difficult")


class Detection:
    """Finds objects in images. Each has a `box` of its left, top, right and bottom edge in pixels, and a `label`.

    Args:
        threshold: The lowest score of an object that is predicted. Metrics and COCO's results file take all scores.
        classes: The names of the classes. The dataset fills it in.
        resize: The size in which the model gets its images. The dataset fills it in from the model.
        max_value: The value of white, for images of more than 8 bits. The dataset fills it in.
    """

    result_files: ClassVar[Mapping[str, str]] = {"coco_results": ".coco.json"}

    def __init__(
        self,
        threshold: Annotated[float, Field(ge=0, le=1)] = 0.3,
        classes: list[str] | None = None,
        resize: dict[str, int] | None = None,
        max_value: PositiveFloat | None = None,
    ) -> None:
        self.columns = {"image": Column("image", max_value=max_value), "objects": Column("json", target=True)}
        self.threshold, self.classes, self.resize = threshold, classes, resize
        self.augmentations: Sequence[Callable[[Any], Any]] = ()  # The dataset sets them, for training alone.

    def check_model(self, model: nn.Module) -> None:
        check_classes(model, Detector, self._names)

    def augment(self, sample: Sample) -> Sample:
        from torchvision import tv_tensors  # It takes seconds.

        image, objects = sample["image"], sample["objects"]
        edges = torch.tensor([own["box"] for own in objects], dtype=torch.float32).reshape(-1, 4)
        boxes = tv_tensors.BoundingBoxes(edges, format="XYXY", canvas_size=(image.height, image.width))
        # A step that drops boxes also drops their entries of `labels`.
        changed: Any = {"image": image, "boxes": boxes, "labels": torch.arange(len(objects))}
        for step in self.augmentations:
            changed = step(changed)
        image, kept = changed["image"], []
        inside = changed["boxes"].double().numpy().clip(0, image.size * 2).round(2)
        for box, number in zip(inside.tolist(), changed["labels"].tolist(), strict=True):
            if box[2] > box[0] and box[3] > box[1]:
                kept.append({**objects[number], "box": box})
        return {"image": image.convert("RGB"), "objects": kept}

    def encode(self, sample: Sample) -> dict[str, Any]:
        image, size = resized(sample["image"], self.resize), torch.tensor(sample["image"].size)
        item: dict[str, Any] = {"images": torch.from_numpy(np.array(image)).permute(2, 0, 1), "size": size}
        if "objects" not in sample:
            return item
        objects = sample["objects"]
        targets = {flag: torch.tensor([flag in own for own in objects], dtype=torch.bool) for flag in _FLAGS}
        targets["boxes"] = torch.tensor([own["box"] for own in objects], dtype=torch.float32).reshape(-1, 4)
        targets["classes"] = torch.tensor([self._names.index(own["label"]) for own in objects], dtype=torch.long)
        # Lockstep seeds each sample anew. With that seed, what the detector draws does not depend on the batch.
        seed, count = torch.initial_seed(), (~targets["crowd"]).sum()
        return item | {"targets": targets | {"size": size}, "num_boxes": count, "seed": seed}

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        """Images stay in a list, since padding would make each one's result depend on its neighbours."""
        lists = {key: [item[key] for item in items] for key in items[0]}
        return {key: torch.stack(own) if key in ("size", "num_boxes") else own for key, own in lists.items()}

    def decode(self, output: Output, batch: Batch) -> Columns:
        objects, results = [], []
        # Pascal VOC gives its classes no ids.
        ids = batch["category_ids"][0] if "category_ids" in batch else {own: n for n, own in enumerate(self._names, 1)}
        rows = zip(output["boxes"], output["box_scores"], output["box_classes"], batch["size"], strict=True)
        for image_id, row in zip(batch["id"], rows, strict=True):
            found = [
                {"box": box, "label": self._names[number], "score": score}
                for box, score, number in zip(*(own.tolist() for own in detections_of(*row)), strict=True)
            ]
            objects.append([own for own in found if own["score"] >= self.threshold])
            results.append([_result(own, image_id, ids[own["label"]]) for own in found if own["label"] in ids])
        return {"objects": objects, "coco_results": results}

    def truth(self, batch: Batch) -> Columns:
        def objects_of(targets: Mapping[str, Any]) -> Objects:
            boxes, classes = targets["boxes"].double().numpy().round(2).tolist(), targets["classes"].tolist()
            return [
                {"box": box, "label": self._names[number]} | {flag: True for flag in _FLAGS if targets[flag][row]}
                for row, (box, number) in enumerate(zip(boxes, classes, strict=True))
            ]

        return {"true_objects": [objects_of(own) for own in batch["targets"]]}

    def review(self, row: Mapping[str, Any]) -> Review:
        """An image's error is the number of objects that were missed, and of boxes that are false, at an IoU of 0.5."""
        predicted, true = row["objects"], row["true_objects"]
        crowd, difficult = (np.array([flag in own for own in true], bool) for flag in _FLAGS)
        found = Detections(_edges(predicted), np.array([own["score"] for own in predicted]), _labels(predicted))
        truth = Truth(_edges(true), _labels(true), crowd, crowd | difficult)
        outcomes = match(found, truth, np.array([0.5]))
        hits, false = int((outcomes == TRUE).sum()), int((outcomes == FALSE).sum())
        missed = int((~truth.ignored).sum()) - hits
        shown = {"found": hits, "mistakes": f"{missed} missed, {false} false"}
        return Review(missed + false, shown, is_wrong=missed + false > 0)

    def draw(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Image.Image:
        shown = {"truth": sample["objects"]} if "objects" in sample else {}
        shown |= {"prediction": prediction["objects"]} if prediction else {}
        return draw_objects(sample["image"], shown or {"no annotations": []}, self._names)

    def export(self, model: Any, format: str, folder: Path) -> str:
        description: dict[str, Any] = {"classes": self._names, "resize": self.resize, "threshold": self.threshold}
        description["max_value"] = self.columns["image"].max_value
        return export_detector(model, description, format, folder)

    @property
    def _names(self) -> list[str]:
        return self.classes or []


def _result(found: Mapping[str, Any], image_id: Any, category_id: Any) -> dict[str, Any]:
    left, top, right, bottom = found["box"]
    bbox = [left, top, round(right - left, 2), round(bottom - top, 2)]
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": found["score"]}


def _edges(objects: Objects) -> Any:
    return np.array([own["box"] for own in objects], float).reshape(-1, 4)


def _labels(objects: Objects) -> Any:
    return np.array([own["label"] for own in objects], str)
