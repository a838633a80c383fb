"""The detectors of torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.models.pretrained.sources import Source, note_source
from framework.tasks.detection.models.layers import labels_for, resize_head
from framework.utils.pretrained import explaining_downloads

PREFIXES = ("fasterrcnn_", "retinanet_", "fcos_", "ssd", "maskrcnn_", "keypointrcnn_")
_BACKGROUND = "__background__"
_OF_CLASSES = ("loss_classifier", "loss_objectness", "classification")


def names() -> list[str]:
    """Mask R-CNN and Keypoint R-CNN cannot learn from boxes alone."""
    from torchvision import models  # It takes seconds.

    return list(models.list_models(models.detection, exclude=["maskrcnn_*", "keypointrcnn_*"]))


class TorchvisionDetector(nn.Module):
    """Each image runs alone, since the library pads a batch, and samples anchors for all its images in turn."""

    statistics = None  # The network resizes and normalises by itself.

    def __init__(
        self, name: str, pretrained: bool, options: Mapping[str, Any], labels: Sequence[str], image_size: int | None
    ) -> None:
        from torchvision import models  # It takes seconds.

        super().__init__()
        self._config = {**options, "model_type": name}
        if image_size and name.startswith("ssd"):
            raise ValueError(f"{name} has a fixed size, so leave out image_size.")
        options = {**({"min_size": image_size, "max_size": image_size * 1333 // 800} if image_size else {}), **options}
        if pretrained:
            weights = models.get_model_weights(name).DEFAULT
            with explaining_downloads(name):
                self.network = models.get_model(name, weights=weights, **options)
            note_source(self.network.parameters(), Source(None, name))
            self.labels = self._fit_head(name, weights.meta["categories"], labels)
        else:
            self.labels = list(labels) if labels[0] == _BACKGROUND else [_BACKGROUND, *labels]
            count = len(self.labels)
            self.network = models.get_model(name, weights=None, weights_backbone=None, num_classes=count, **options)
        # Faster R-CNN and RetinaNet take a mean over the images, and FCOS and SSD one over what matches a box.
        divisor = (1.0, 0.0) if name.startswith(("fasterrcnn", "retinanet")) else (0.0, 1.0)
        self.divisors = {"class": divisor, "box": divisor}

    def runs_alone(self, has_targets: bool) -> bool:
        return True

    def saved_config(self) -> dict[str, Any]:
        return self._config

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> dict[str, Tensor]:
        image = images[0] / 255
        sides = torch.stack([torch.as_tensor(image.shape[axis]) for axis in (2, 1, 2, 1)]).to(image)
        if not self.training:
            (found,) = self.network([image])
            return {"boxes": (found["boxes"] / sides)[None], **{key: found[key][None] for key in ("scores", "labels")}}
        losses = self.network([image], [own | {"boxes": own["boxes"] * sides} for own in targets or ()])
        return {
            "class_loss": torch.stack([value for key, value in losses.items() if key in _OF_CLASSES]).sum(),
            "box_loss": torch.stack([value for key, value in losses.items() if key not in _OF_CLASSES]).sum(),
        }

    def _fit_head(self, name: str, known: Sequence[str], classes: Sequence[str]) -> list[str]:
        labels, kept = labels_for(name, known, classes, 1)
        if name.startswith("fasterrcnn"):
            predictor = self.network.roi_heads.box_predictor
            resize_head(predictor.parameters(), len(known), kept, len(labels))
            for layer in predictor.children():
                layer.out_features = len(layer.weight)
            return labels
        head = self.network.head.classification_head
        for part in head.module_list if name.startswith("ssd") else [head.cls_logits]:
            layer = list(part.modules())[-1]
            resize_head(layer.parameters(), len(known), kept, len(labels), groups=len(layer.weight) // len(known))
            layer.out_channels = len(layer.weight)
        setattr(head, "num_columns" if name.startswith("ssd") else "num_classes", len(labels))
        return labels
