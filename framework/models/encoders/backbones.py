"""The image models of torchvision and timm, without their classifiers."""

import functools
import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import suggest
from framework.models.encoders.base import Encoded, Encoder, read
from framework.models.encoders.image import from_map, from_tokens
from framework.models.pretrained import images, torchvision_zoo
from framework.models.pretrained.sources import Source, note_source
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads

_AFTER_THE_FEATURES = ("avgpool", "classifier", "fc", "head", "heads")


class _Backbone(Encoder):
    def _finish(self, image_shape: Sequence[int], frozen: bool) -> None:
        with torch.no_grad():
            self.size = self.eval()({"image": torch.zeros(1, *image_shape)}).tokens.shape[2]
        self.train().freeze_if(frozen)


def _from_patches(tokens: Tensor, leading: int, grid: int | None, pooled: Tensor) -> Encoded:
    """`leading` tokens, such as a class token, stand before the patches."""
    patches = tokens[:, leading:]
    if not grid:
        return from_tokens(patches, pooled)
    if math.isqrt(patches.shape[1]) ** 2 != patches.shape[1]:
        raise ValueError("grid needs square images.")
    return from_map(patches.transpose(1, 2).unflatten(2, (math.isqrt(patches.shape[1]), -1)), grid, pooled)


class TorchvisionEncoder(_Backbone):
    """Encodes an image with a model of torchvision. Its tokens are the last map's cells, or a transformer's patches.

    Args:
        image_shape: The channels, height and width of an image. The dataset fills it in.
        name: The model's name in torchvision, such as `resnet50`.
        weights: The pretrained weights, such as `DEFAULT`. With `null`, the model starts from scratch.
        options: Further arguments for torchvision's builder.
        grid: If set, the tokens are averaged down to a square with this many on a side.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_shape: Sequence[int],
        name: str,
        weights: str | None = None,
        options: dict[str, Any] | None = None,
        grid: PositiveInt | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        network, self._options = torchvision_zoo.build(name, weights, options)
        self._grid, self._name = grid, name
        self._rescales = getattr(network, "transform_input", False)
        if name.startswith("vit_"):
            network.heads = nn.Identity()
            self.network: Any = network
        else:
            parts = takewhile(lambda part: part[0] not in _AFTER_THE_FEATURES, network.named_children())
            self.network = nn.Sequential(
                OrderedDict((key, nn.Sequential(*part) if type(part) is nn.ModuleList else part) for key, part in parts)
            )
            if name.startswith("densenet"):  # Its last activation is no module.
                self.network.append(nn.ReLU())
        self._finish(image_shape, frozen)

    check_arguments = staticmethod(torchvision_zoo.check)
    data_needs = staticmethod(torchvision_zoo.data_needs)
    checkpoint_decides = staticmethod(torchvision_zoo.checkpoint_decides)

    def forward(self, batch: Batch) -> Encoded:
        image, network = read(batch, "image"), self.network
        if not self._name.startswith("vit_"):
            return from_map(network(torchvision_zoo.as_inception_input(image) if self._rescales else image), self._grid)
        if image.shape[2:] != (network.image_size,) * 2:
            raise ValueError(f"{self._name} takes images of {network.image_size} pixels a side.")
        patches = network.conv_proj(image).flatten(2).transpose(1, 2)
        tokens = network.encoder(torch.cat([network.class_token.expand(image.shape[0], -1, -1), patches], 1))
        return _from_patches(tokens, 1, self._grid, tokens[:, 0])

    def export_arguments(self) -> dict[str, Any]:
        return {"weights": None, "options": self._options}


class TimmEncoder(_Backbone):
    """Encodes an image with a model of timm. Its tokens are the last map's cells, or a transformer's patches.

    Args:
        image_shape: The channels, height and width of an image. The dataset fills it in.
        name: The model's name in timm, such as `resnet50.a1_in1k`.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        options: Further arguments for `timm.create_model`.
        grid: If set, the tokens are averaged down to a square with this many on a side.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
        pooling: Whether the last map is pooled by its mean, or in the model's own way.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_shape: Sequence[int],
        name: str,
        pretrained: bool = True,
        options: dict[str, Any] | None = None,
        grid: PositiveInt | None = None,
        frozen: bool = False,
        pooling: Literal["mean", "own"] = "mean",
    ) -> None:
        super().__init__()
        self.check_arguments(name, options)
        self._pooling = pooling  # It applies to a feature map. A vision transformer always pools in its own way.
        timm, options, self._grid = optional("timm"), dict(options or {}), grid
        known = timm.get_pretrained_cfg(name)
        if known and known.fixed_input_size and list(known.input_size) != list(image_shape):
            options.setdefault("img_size", list(image_shape[1:]))
        self._create = functools.partial(timm.create_model, name, **{"num_classes": 0} | options)
        with explaining_downloads(name):
            self.network = self._create(pretrained)
        if pretrained and known and known.hf_hub_id:
            note_source(self.network.parameters(), Source("timm", known.hf_hub_id))
        # A head that widens the features, as MobileNet's does, gives vectors of another size than the tokens'.
        widths = (getattr(self.network, size, None) for size in ("num_features", "head_hidden_size"))
        self._has_own_pooling = pooling == "own" and len(set(widths) - {None}) == 1
        self._finish(image_shape, frozen)

    @staticmethod
    def check_arguments(name: str, options: dict[str, Any] | None = None) -> None:
        timm = optional("timm")
        names = {*timm.list_models(), *timm.list_pretrained()}
        if name not in names:
            raise ValueError(f"timm has no model '{name}'. {suggest(name, names)}")
        # Such options would make timm open files, when a saved model is loaded too.
        for option in options or {}:
            if "checkpoint_path" in option or "pretrained" in option:
                raise ValueError(f"options.{option} is not passed on. For other weights, see checkpoint.init_from.")

    @staticmethod
    def data_needs(name: str) -> Needs:
        known = optional("timm").get_pretrained_cfg(name)
        return {"image": {"size": known.input_size[1], "mean": [*known.mean], "std": [*known.std]} if known else {}}

    @staticmethod
    def checkpoint_decides(name: str, pretrained: bool = True) -> dict[str, Any]:
        if not pretrained or not (known := optional("timm").get_pretrained_cfg(name)):
            return {}
        return {"name": name, "needs": {"image": images.of_timm(vars(known))}, "arguments": {"pooling": "own"}}

    def forward(self, batch: Batch) -> Encoded:
        features = self.network.forward_features(read(batch, "image"))
        if features.dim() == 4:
            channels_come_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
            cells = features.permute(0, 3, 1, 2) if channels_come_last else features
            own = self.network.forward_head(features, pre_logits=True) if self._has_own_pooling else None
            return from_map(cells, self._grid, own if own is not None and own.shape == cells.shape[:2] else None)
        pooled = self.network.forward_head(features, pre_logits=True)
        if pooled.shape != features[:, 0].shape:
            pooled = features.mean(1)
        leading = getattr(self.network, "num_prefix_tokens", int(hasattr(self.network, "cls_token")))
        return _from_patches(features, leading, self._grid, pooled)

    def load_base(self, file: Path) -> None:
        """Load the pretrained weights that a saved model left out."""
        self.network = self._create(True, pretrained_cfg_overlay={"file": str(file)})
        note_source(self.network.parameters(), Source("timm", str(file.parent)))
        self.train().freeze_if(self.is_frozen)

    def export_arguments(self) -> dict[str, Any]:
        return {"pretrained": False, "pooling": self._pooling}
