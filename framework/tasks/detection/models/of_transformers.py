"""The detectors of transformers, which all descend from DETR."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, abridge
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.images import statistics_of
from framework.tasks.detection.models.layers import labels_for, resize_head
from framework.utils.pretrained import fetching

_WITH_SOFTMAX = ("detr", "table-transformer", "yolos")  # The others score each class by itself.
_REAL_TIME = ("rt_detr", "rt_detr_v2", "d_fine")
FAMILIES = (*_WITH_SOFTMAX, "conditional_detr", "dab-detr", "deformable_detr", *_REAL_TIME)
_HEADS = re.compile(r"(class_embed|score_head|class_labels_classifier)(\.\d+|\.layers\.2)?$")
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_TOP = 100  # Conditional and Deformable DETR give this many pairs of a box and a class.


class Preparation(NamedTuple):
    resize: dict[str, int]
    statistics: dict[str, list[float]]


def config_of(name: str | None, settings: Mapping[str, Any] | None) -> Any:
    config = transformers_zoo.make_config(name, settings, {})
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"{name or 'it'} is a model of the type {config.model_type}. Lockstep can keep a loss independent of the "
            f"workers and the micro-batches only for the detectors of torchvision, and for {abridge(FAMILIES)}."
        )
    return config


def preparation_of(name: str | None, config: Any, image_size: int | None) -> Preparation:
    """Ask the checkpoint's image processor. A model that has none gets what is usual for its family."""
    if name and (not os.path.isdir(name) or os.path.exists(os.path.join(name, "preprocessor_config.json"))):
        with fetching(name) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, statistics = {key: side for key, side in dict(processor.size).items() if side}, statistics_of(processor)
    elif config.model_type in _REAL_TIME:
        size, statistics = {"height": 640, "width": 640}, {"mean": [0.0] * 3, "std": [1.0] * 3}
    else:
        size, statistics = {"shortest_edge": 800, "longest_edge": 1333}, _IMAGENET
    if "height" in size or config.model_type in _REAL_TIME:
        sides = {key: image_size or size.get(key) or size[f"max_{key}"] for key in ("width", "height")}
        if config.model_type in _REAL_TIME and any(side % 32 for side in sides.values()):
            raise ValueError(f"image_size must be a multiple of 32 for {config.model_type}.")
        return Preparation(sides, statistics)
    shortest = size.get("shortest_edge") or min(size.values())
    longest = max(size.values()) * (image_size or shortest) // shortest
    resize = {"shortest_edge": image_size or shortest, "longest_edge": longest}
    return Preparation(resize | ({"multiple": 16} if config.model_type == "yolos" else {}), statistics)


class TransformersDetector(nn.Module):
    """Images of one size run together. The library then divides its losses by their boxes, which is undone here."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str | None,
        pretrained: bool,
        settings: Mapping[str, Any] | None,
        labels: Sequence[str],
        statistics: Mapping[str, list[float]] | None,
    ) -> None:
        super().__init__()
        config = config_of(name, settings)
        if not pretrained:
            _name_outputs(config, labels)
        self.network = transformers_zoo.build("AutoModelForObjectDetection", name, config, pretrained)
        self.labels = self._fit_head(name, labels) if name and pretrained else list(labels)
        self.statistics = statistics or preparation_of(name, config, None).statistics
        for key, values in self.statistics.items():
            self.register_buffer(key, 255 * torch.tensor(values).reshape(3, 1, 1), persistent=False)
        self._has_softmax = config.model_type in _WITH_SOFTMAX
        self._is_real_time = config.model_type in _REAL_TIME
        self.divisors = {"class": (0.0, 1.0), "box": (0.0, 1.0)}
        if self._has_softmax:  # It takes a mean over all queries, in which those that match no object weigh less.
            queries = getattr(config, "num_queries", None) or config.num_detection_tokens
            self.divisors["class"] = (config.eos_coefficient * queries, 1 - config.eos_coefficient)
        # Denoising queries are random, and D-FINE has a loss that is no sum over the images.
        self._learns_alone = config.model_type == "d_fine" or _draws(config.to_dict())

    def runs_alone(self, has_targets: bool) -> bool:
        return has_targets and (self._learns_alone if self.training else self.network.config.model_type == "d_fine")

    def saved_config(self) -> dict[str, Any]:
        config: dict[str, Any] = transformers_zoo.saved_config(self.network.config)["config"]
        return config

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> dict[str, Tensor]:
        from torchvision.ops import box_convert  # It takes seconds.

        labels = None
        if targets:
            _refuse_accelerate()
            labels = [
                {"class_labels": own["labels"], "boxes": box_convert(own["boxes"], "xyxy", "cxcywh")} for own in targets
            ]
        output = self.network(pixel_values=(images - self.mean) / self.std, labels=labels)
        found = {} if self.training else self._detections(output.logits.float(), output.pred_boxes.float())
        if not labels:
            return found
        of_classes = sum(value for key, value in output.loss_dict.items() if key.startswith(("loss_ce", "loss_vfl")))
        return found | {"class_loss": of_classes, "box_loss": output.loss - of_classes}

    def _detections(self, logits: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Choose as the family's own `post_process_object_detection` does."""
        centres, sides = boxes[..., :2], boxes[..., 2:]
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], -1)
        if self._has_softmax:
            scores, labels = logits.softmax(-1)[..., :-1].max(-1)
            return {"boxes": boxes, "scores": scores, "labels": labels}
        _, queries, count = logits.shape
        scores, places = logits.sigmoid().flatten(1).topk(queries if self._is_real_time else min(_TOP, queries * count))
        chosen = boxes.gather(1, (places // count)[..., None].expand(-1, -1, 4))
        return {"boxes": chosen, "scores": scores, "labels": places % count}

    def _fit_head(self, name: str, classes: Sequence[str]) -> list[str]:
        config = self.network.config
        known = [str(config.id2label.get(number)) for number in range(config.num_labels)]
        labels, kept = labels_for(name, known, classes, 0)
        heads = [
            layer
            for key, layer in self.network.named_modules()
            if _HEADS.search(key) and isinstance(layer, nn.Linear | nn.Embedding)
        ]
        extras = {own: len(own) - len(known) for layer in heads for own in layer.parameters()}  # Some are tied.
        for parameter, extra in extras.items():
            resize_head([parameter], len(known), kept, len(labels), extra=extra)
        for layer in heads:
            if isinstance(layer, nn.Linear):
                layer.out_features = len(layer.weight)
            else:
                layer.num_embeddings, layer.padding_idx = len(layer.weight), len(labels)
        _name_outputs(config, labels)
        return labels


def _name_outputs(config: Any, labels: Sequence[str]) -> None:
    config.id2label, config.label2id = dict(enumerate(labels)), {label: n for n, label in enumerate(labels)}


def _draws(settings: Mapping[str, Any]) -> bool:
    """Whether a config has dropout or denoising queries."""
    return any(
        _draws(value) if isinstance(value, Mapping) else re.search("drop|num_denoising", str(key)) and value
        for key, value in settings.items()
    )


def _refuse_accelerate() -> None:
    """Once that library is started, each call of DETR's loss waits for all ranks, whose numbers of calls differ."""
    module = sys.modules.get("accelerate.state")
    if module and module.PartialState._shared_state.get("num_processes", 1) > 1:  # noqa: SLF001 - Asking starts it.
        raise ConfigError("model: the detector's loss cannot run on several workers once accelerate has been started.")
