"""The segmentation models of transformers and torchvision, and what any checkpoint wants of its images."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, abridge
from framework.models.pretrained import images, labels, transformers_zoo
from framework.models.pretrained.sources import Source, note_source, source_of
from framework.targets.classes import rows_among
from framework.tasks.segmentation.models.encoders import any_size_options
from framework.utils.console import log
from framework.utils.pretrained import explaining_downloads, fetching


class TorchvisionSegmenter(nn.Module):
    def __init__(self, name: str, pretrained: bool, classes: Sequence[Any]) -> None:
        super().__init__()
        models = _torchvision_models()
        if not pretrained:
            self.network = models.get_model(name, weights=None, weights_backbone=None, num_classes=len(classes))
            return
        with explaining_downloads(name):
            self.network = models.get_model(name, weights="DEFAULT")
        self.network.aux_classifier = None  # No loss reads it.
        note_source(self.network.parameters(), Source(None, name))
        _fit_head(self.network.classifier, name, torchvision_classes(name), classes)

    def forward(self, image: Tensor) -> Tensor:
        scores: Tensor = self.network(image)["out"]
        return scores


class TransformersSegmenter(nn.Module):
    def __init__(self, name: str | None, config: Any, pretrained: bool, classes: Sequence[Any]) -> None:
        super().__init__()
        has_head = bool(name and pretrained and _has_head(config))
        theirs = labels.names_of(config) or list(map(str, range(config.num_labels)))
        if not has_head:
            config.num_labels = len(classes)
        if hasattr(config, "use_auxiliary_head"):
            config.use_auxiliary_head = False  # No loss reads it.
        self.network = transformers_zoo.build("AutoModelForSemanticSegmentation", name, config, pretrained)
        if has_head:
            _fit_head(self.network, str(name), theirs, classes)
        self.network.config.id2label = dict(enumerate(map(str, classes)))
        self.network.config.label2id = {str(own): number for number, own in enumerate(classes)}
        self._options = any_size_options(self.network)

    def forward(self, image: Tensor) -> Tensor:
        scores: Tensor = self.network(pixel_values=image, **self._options).logits
        return scores


def torchvision_segmenters() -> list[str]:
    names: list[str] = _torchvision_models().list_models(module=_torchvision_models().segmentation)
    return names


def torchvision_classes(name: str) -> list[str]:
    return [own.strip("_") for own in _torchvision_models().get_model_weights(name).DEFAULT.meta["categories"]]


def torchvision_needs(name: str) -> dict[str, Any]:
    preset = _torchvision_models().get_model_weights(name).DEFAULT.transforms()
    if name in ("googlenet", "inception_v3"):  # They rescale their input to this range themselves.
        return {"image": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    statistics = {"mean": preset.mean, "std": preset.std}
    if name not in torchvision_segmenters():
        return {"image": statistics}
    geometry = {"resize": preset.resize_size, "size": preset.resize_size * 2, "whole": True}
    return {"image": statistics | geometry, "classes": {"order": torchvision_classes(name)}}


def is_segmenter(config: Any) -> bool:
    """Return whether a config is built as its library's own segmentation model, and not as the encoder of a U-Net."""
    library = transformers_zoo.library()
    if type(config) in library.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING:
        raise ValueError(
            f"{config.model_type} predicts a set of objects, and not scores for each pixel. Name a model of "
            "AutoModelForSemanticSegmentation, such as SegFormer, or an image encoder."
        )
    is_only_for_masks = config.model_type in ("segformer", "upernet", "dpt")
    return type(config) in library.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING and (is_only_for_masks or _has_head(config))


def transformers_needs(name: str, config: Any) -> dict[str, Any]:
    needs = {"classes": {"order": order}} if _has_head(config) and (order := labels.names_of(config)) else {}
    try:
        with fetching(name) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except ConfigError:
        if not os.path.isdir(name):
            raise
        log.warning(f"{name} has no preprocessor_config.json, so its images are normalised as ImageNet's are.")
        return needs
    wanted = images.statistics_of(processor) | {"bgr": bool(getattr(processor, "do_flip_channel_order", False))}
    if _has_head(config) and (preset := images.geometry_of(processor).get("preset")):
        # Where the library would crop the centre and lose the rest, tiles of that size cover the image.
        wanted |= {"resize": preset["resize"], "size": preset["crop"], "interpolation": preset["interpolation"]}
    return {**needs, "image": wanted}


def _has_head(config: Any) -> bool:
    return any(name.endswith("ForSemanticSegmentation") for name in config.architectures or ())


@torch.no_grad()
def _fit_head(network: nn.Module, name: str, theirs: Sequence[str], classes: Sequence[Any]) -> None:
    """Each class keeps the pretrained row of its name or, in a head of as many classes, the row at its place."""
    rows: list[int | None] = [next(iter(rows_among(theirs, [own]) or ()), None) for own in classes]
    if len(theirs) == len(classes):
        rows = [place if row is None and place not in rows else row for place, row in enumerate(rows)]
        rows = list(rows_among(theirs, classes) or rows)  # A list may have one name twice.
    convolutions = [(path, layer) for path, layer in network.named_modules() if isinstance(layer, nn.Conv2d)]
    # LR-ASPP adds up the scores of two layers, and DPT and DeepLab do not name theirs.
    for path, old in [own for own in convolutions if "classifier" in own[0]] or convolutions[-1:]:
        if old.weight.shape != (len(theirs), old.in_channels, 1, 1):
            raise ValueError(f"the layer that scores the classes of {name} was not found.")
        new = nn.Conv2d(old.in_channels, len(classes), 1, bias=old.bias is not None)
        for ours, known in zip(new.parameters(), old.parameters(), strict=True):
            for place, row in enumerate(rows):
                ours[place] = ours[place] if row is None else known[row]
        note_source(new.parameters(), None if None in rows else source_of(old.weight))
        network.set_submodule(path, new)
    if new_classes := [own for own, row in zip(classes, rows, strict=True) if row is None]:
        log.info(f"{name} does not know the classes {abridge(new_classes, 6)}, whose scores start at random.")


def _torchvision_models() -> Any:
    import torchvision  # It takes seconds.

    return torchvision.models
