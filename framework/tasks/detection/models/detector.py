"""A detector of transformers or torchvision, whose result for an image never depends on the rest of its batch."""

import os
from collections import defaultdict
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import suggest
from framework.tasks.detection.models import of_torchvision, of_transformers
from framework.tasks.detection.models.layers import replace_batch_norm
from framework.utils.imports import require
from framework.utils.seeding import key, seed_all

_OUTPUTS = {"boxes": "boxes", "scores": "box_scores", "labels": "box_classes"}


class Detector(nn.Module):
    """Builds a detector of transformers or torchvision for the dataset's classes, and keeps those that it knows.

    Args:
        classes: The names of the classes. The dataset fills it in.
        name: A detector on the hub or in a folder, or one of torchvision's, such as `fasterrcnn_resnet50_fpn_v2`.
            Without it, a new model of `config.model_type` is built.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        image_size: The shorter side to which images are resized or, for a model of square images, both sides. By
            default it is the model's own.
        config: Changes to the model's config in transformers, or further arguments for torchvision's builder.
        trained: What a saved model knows of its outputs and its normalisation. Lockstep fills it in.
    """

    classes_by_label: Tensor
    labels_by_class: Tensor
    calls_vary = True  # Images of different sizes run apart.

    def __init__(
        self,
        classes: list[str],
        name: str | None = None,
        pretrained: bool = True,
        image_size: PositiveInt | None = None,
        config: dict[str, Any] | None = None,
        trained: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.classes, pretrained = classes, pretrained and name is not None
        trained = trained or {"labels": classes, "statistics": None, "group_norm": not pretrained}
        self.detector: of_torchvision.TorchvisionDetector | of_transformers.TransformersDetector
        if kind := _torchvision_name(name, config):
            options = {own: value for own, value in (config or {}).items() if own != "model_type"}
            self.detector = of_torchvision.TorchvisionDetector(kind, pretrained, options, trained["labels"], image_size)
        else:
            require("scipy")  # The library matches boxes with it.
            arguments = (name, pretrained, config, trained["labels"], trained["statistics"])
            self.detector = of_transformers.TransformersDetector(*arguments)
        replace_batch_norm(self.detector, trained["group_norm"])
        labels = self.detector.labels
        self._trained = trained | {"labels": labels, "statistics": self.detector.statistics}
        self.loss_info = {"divisors": self.detector.divisors}
        rows = torch.tensor([labels.index(own) for own in classes])
        numbers = torch.full([len(labels)], -1).index_copy(0, rows, torch.arange(len(rows)))
        self.register_buffer("labels_by_class", rows, persistent=False)
        self.register_buffer("classes_by_label", numbers, persistent=False)

    @staticmethod
    def data_needs(
        name: str | None = None, image_size: int | None = None, config: dict[str, Any] | None = None
    ) -> Needs:
        if not name and "model_type" not in (config or {}):
            raise ValueError("it needs a name or, for a new model, config.model_type.")
        if _torchvision_name(name, config):
            return {"image": {}}
        given = of_transformers.config_of(name, config)
        return {"image": {"resize": of_transformers.preparation_of(name, given, image_size).resize}}

    def export_arguments(self) -> dict[str, Any]:
        return {"name": None, "config": self.detector.saved_config(), "trained": self._trained}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the sums of the losses and, in evaluation, the detections. Those of the class -1 are none."""
        images, has_targets = batch["images"], "targets" in batch
        runs_alone = self.detector.runs_alone(has_targets)
        groups = defaultdict(list)
        for number, image in enumerate(images):
            groups[number if runs_alone else image.shape].append(number)
        sums: dict[str, Tensor] = {}
        found: dict[int, dict[str, Tensor]] = {}
        for numbers in groups.values():
            if self.training and runs_alone:
                seed_all(key(batch["seed"][numbers[0]], "detector"), images[0].device)
            targets = [self._targets(batch["targets"][number]) for number in numbers] if has_targets else []
            output = self.detect(torch.stack([images[number] for number in numbers]), targets)
            for part, (per_image, per_box) in self.detector.divisors.items():
                if (name := f"{part}_loss") in output:
                    divisor = sum(per_image + per_box * len(own["labels"]) for own in targets)
                    sums[name] = sums.get(name, 0) + output[name] * (divisor or 1)
            for row, number in enumerate(numbers):
                found[number] = {ours: output[theirs][row] for theirs, ours in _OUTPUTS.items() if theirs in output}
        rows = [found[number] for number in range(len(images))]
        return sums | {name: pad_sequence([row[name] for row in rows], True, -1) for name in rows[0]}

    def detect(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> dict[str, Tensor]:
        """Run images of one size. Boxes come as shares of the sides, and labels as numbers of the dataset's classes."""
        output: dict[str, Tensor] = self.detector(images, targets or None)
        return output | ({"labels": self.classes_by_label[output["labels"]]} if "labels" in output else {})

    def _targets(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """A crowd is no single object, so it is not learnt."""
        single, sides = ~given["crowd"], given["size"].repeat(2)
        return {"boxes": given["boxes"][single] / sides, "labels": self.labels_by_class[given["classes"][single]]}


def _torchvision_name(name: str | None, config: dict[str, Any] | None) -> str | None:
    kind = str(name or (config or {}).get("model_type"))
    if not kind.startswith(of_torchvision.PREFIXES) or "/" in kind or (name and os.path.isdir(name)):
        return None
    if kind not in of_torchvision.names():
        raise ValueError(
            f"torchvision has no detector of boxes alone '{kind}'. {suggest(kind, of_torchvision.names())}"
        )
    return kind
