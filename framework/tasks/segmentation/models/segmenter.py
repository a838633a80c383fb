"""One model class for every name: a library's own segmentation model, or a U-Net on its encoder."""

import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.encoders.backbones import TimmEncoder
from framework.models.encoders.base import read
from framework.models.pretrained import torchvision_zoo, transformers_zoo
from framework.models.pretrained.sources import source_of
from framework.tasks.segmentation.models import libraries
from framework.tasks.segmentation.models.encoders import TimmMaps, TorchvisionMaps, TransformersMaps
from framework.tasks.segmentation.models.unet import UNet


class Segmenter(nn.Module):
    """Gives each pixel a score for each class, with a library's segmentation model or a U-Net on its image encoder.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        image_shape: The channels, height and width of a tile. The dataset fills it in.
        name: A model as `timm/NAME` or `torchvision/NAME`, or one of transformers on the hub or in a folder. A
            segmentation model is used as it is, and any other becomes the encoder of a U-Net. With `null`, a plain
            U-Net is trained from scratch.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers. Without `name`, its `model_type` builds a new model.
        channels: The U-Net's own channels at each level, from the finest. A plain U-Net has this many levels.
        freeze_batchnorm: Whether pretrained BatchNorm layers keep their statistics, so that small batches do no harm
            and the number of workers changes no result.
        classes: The names of the classes, by which a pretrained head keeps its rows. The dataset fills it in.
        architecture: In a saved model, the name in timm or torchvision, for which nothing is downloaded.
    """

    calls_vary = True  # The number of an image's tiles follows from its size.

    def __init__(
        self,
        num_classes: int,
        image_shape: Sequence[int],
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        channels: Sequence[PositiveInt] = (16, 32, 64, 128, 256),
        freeze_batchnorm: bool = True,
        classes: list[Any] | None = None,
        architecture: str | None = None,
    ) -> None:
        super().__init__()
        self.check_arguments(name, config, architecture, channels)
        library, own = _library_of(name or architecture, config)
        pretrained, classes = pretrained and bool(name), classes or list(range(num_classes))
        self.classes = classes
        part: nn.Module | None = None
        if library == "timm":
            part = TimmMaps(own, pretrained, image_shape[1:])
        elif library == "torchvision" and own in libraries.torchvision_segmenters():
            part = libraries.TorchvisionSegmenter(own, pretrained, classes)
        elif library == "torchvision":
            part = TorchvisionMaps(own, pretrained)
        elif library == "transformers":
            settings = _transformers_config(name, config)
            if libraries.is_segmenter(settings):
                part = libraries.TransformersSegmenter(name, settings, pretrained, classes)
            else:
                part = TransformersMaps(name, settings, pretrained)
        self._saved: dict[str, Any] = {"name": None, "architecture": f"{library}/{own}" if library else None}
        if isinstance(part, libraries.TransformersSegmenter | TransformersMaps):
            self._saved = transformers_zoo.saved_config(part.network.config)
        is_whole = isinstance(part, libraries.TorchvisionSegmenter | libraries.TransformersSegmenter)
        self.network = part if part and is_whole else UNet(part, image_shape, num_classes, channels)
        self.graph_safe = self.channels_last = library != "transformers"
        self._frozen = [path for path, norm in _batch_norms(self) if freeze_batchnorm and source_of(norm.weight)]
        self._pooled = _after_global_pooling(self) if is_whole else []
        self.train()

    @staticmethod
    def check_arguments(
        name: str | None = None,
        config: dict[str, Any] | None = None,
        architecture: str | None = None,
        channels: Sequence[int] = (1,),
    ) -> None:
        library, own = _library_of(name or architecture, config)
        if not channels:
            raise ValueError("channels needs at least one number.")
        if library == "timm":
            TimmEncoder.check_arguments(own)
        elif library == "torchvision" and own not in libraries.torchvision_segmenters():
            torchvision_zoo.check(own)
        elif library == "transformers" and not name and "model_type" not in (config or {}):
            raise ValueError("a new model of transformers needs config.model_type.")
        if config and library != "transformers":
            raise ValueError(f"config is for models of transformers, and {own} is one of {library}.")

    @staticmethod
    def data_needs() -> Needs:
        return {"image": {}}

    @staticmethod
    def checkpoint_decides(name: str, pretrained: bool = True, config: dict[str, Any] | None = None) -> dict[str, Any]:
        if not (name and pretrained):
            return {}
        library, own = _library_of(name, config)
        if library == "timm":
            wanted = TimmEncoder.data_needs(own)["image"]
            needs = {"image": {key: wanted[key] for key in ("mean", "std") if key in wanted}}
        elif library == "torchvision":
            needs = libraries.torchvision_needs(own)
        else:
            libraries.is_segmenter(settings := _transformers_config(name, config))
            needs = libraries.transformers_needs(name, settings)
        return {"name": name, "needs": needs, "arguments": {}}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._frozen:
            self.get_submodule(path).eval()
        return self

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        image = read(batch, "image")
        if self.training:
            return {"scores": self._in_training(image)}
        if "extents" not in batch:
            return {"scores": self.network(image)}
        height, width = image.shape[2:]
        if all(tuple(own) == (height, width) for own in batch["extents"]):
            # However many tiles an image has, a pass takes no more memory than one in training.
            return {"scores": torch.cat([self.network(tiles) for tiles in image.split(len(batch["shapes"]))])}
        rows = []
        for tile, (own_height, own_width) in zip(image.split(1), batch["extents"], strict=True):
            scores = self.network(tile[..., :own_height, :own_width])  # Padding would change what the model sees.
            rows.append(nn.functional.pad(scores, (0, width - own_width, 0, height - own_height)))
        return {"scores": torch.cat(rows)}

    def export_arguments(self) -> dict[str, Any]:
        return self._saved

    def _in_training(self, image: Tensor) -> Tensor:
        """BatchNorm cannot normalise the one value that global pooling leaves of a lone sample."""
        norms = [norm for norm in map(self.get_submodule, self._pooled) if norm.training and image.shape[0] == 1]
        for norm in norms:
            norm.eval()
        try:
            scores: Tensor = self.network(image)
        finally:
            for norm in norms:
                norm.train()
        return scores


def _library_of(name: str | None, config: dict[str, Any] | None) -> tuple[str | None, str]:
    """Return the library, and the model's name in it. Names of timm and torchvision's segmenters need no prefix."""
    if not name:
        return "transformers" if config else None, ""
    prefix, slash, rest = name.partition("/")
    if prefix in ("timm", "torchvision") and rest:
        return prefix, rest
    if slash or os.path.isdir(name):
        return "transformers", name
    return "torchvision" if name in libraries.torchvision_segmenters() else "timm", name


def _transformers_config(name: str | None, config: dict[str, Any] | None) -> Any:
    """Of a model for images and texts, such as CLIP, the half for images is taken."""
    settings = transformers_zoo.derived_config(name, config, {})
    return getattr(settings, "vision_config", settings)


def _batch_norms(model: nn.Module, prefix: str = "") -> list[tuple[str, Any]]:
    modules = model.named_modules(prefix=prefix)
    return [(path, own) for path, own in modules if isinstance(own, nn.BatchNorm2d) and own.affine]


def _after_global_pooling(model: nn.Module) -> list[str]:
    """Name the BatchNorm layers in blocks that pool a whole map, as the heads of DeepLab and UperNet have them."""

    def pools(module: nn.Module) -> bool:
        return any(isinstance(own, nn.AdaptiveAvgPool2d) and own.output_size == 1 for own in module.children())

    return [path for prefix, block in model.named_modules() if pools(block) for path, _ in _batch_norms(block, prefix)]
