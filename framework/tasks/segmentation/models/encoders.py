"""The image encoders of three libraries, each giving its feature maps as (samples, channels, height, width).

A vision transformer gives one map, of its patches. Its input is resized so that whole patches cover the image.
"""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from framework.models.encoders.backbones import TorchvisionEncoder
from framework.models.pretrained import torchvision_zoo, transformers_zoo
from framework.models.pretrained.sources import Source, note_source
from framework.tasks.segmentation.tiling import at_shape
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads


class TimmMaps(nn.Module):
    def __init__(self, name: str, pretrained: bool, shape: Sequence[int]) -> None:
        super().__init__()
        timm, patch = optional("timm"), re.search(r"patch(\d+)", name)
        known = timm.get_pretrained_cfg(name)
        self._shape = _in_whole(shape, int(patch[1]) if patch else 32) if known and known.fixed_input_size else None
        options = {"img_size": self._shape} if self._shape else {}
        try:
            with explaining_downloads(name):
                self.network = timm.create_model(name, pretrained, features_only=True, **options)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ValueError(f"timm cannot give the feature maps of {name} at {list(shape)}: {error!s:.200}") from None
        note_source(self.network.parameters(), Source(None, name) if pretrained else None)
        self._has_channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.network(at_shape(image, self._shape) if self._shape else image)
        return [own.permute(0, 3, 1, 2) if self._has_channels_last else own for own in maps]


class TorchvisionMaps(nn.Module):
    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        side, self._name = torchvision_zoo.data_needs(name, "DEFAULT")["image"]["size"], name
        options = {"image_size": side} if name.startswith("vit_") else None
        self._shape = (side, side) if name.startswith(("vit_", "maxvit")) else None
        self.encoder = TorchvisionEncoder((3, side, side), name, "DEFAULT" if pretrained else None, options)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [at_shape(image, self._shape) if self._shape else image]
        if self._name.startswith("vit_"):
            tokens = self.encoder({"image": maps[0]}).tokens
            return [_as_map(tokens, [round(tokens.shape[1] ** 0.5)] * 2)]
        for part in self.encoder.network:
            for layer in part if type(part) is nn.Sequential else [part]:
                maps.append(layer(maps[-1]))
        if self._name.startswith("swin"):  # Its last layer alone puts the channels first.
            return [own.permute(0, 3, 1, 2) for own in maps[1:-1]]
        return maps[1:]


class TransformersMaps(nn.Module):
    def __init__(self, name: str | None, config: Any, pretrained: bool) -> None:
        super().__init__()
        self.network = transformers_zoo.build("AutoModel", name, config, pretrained)
        if getattr(self.network, "pooler", None) is not None:
            self.network.pooler.requires_grad_(False)  # Nothing reads it.
        self._options = any_size_options(self.network)
        self._patch = patch if isinstance(patch := getattr(config, "patch_size", 1), int) else 1

    def forward(self, image: Tensor) -> list[Tensor]:
        shape = _in_whole(image.shape[2:], self._patch)
        output = self.network(pixel_values=at_shape(image, shape), output_hidden_states=True, **self._options)
        states = output.get("reshaped_hidden_states") or output.get("hidden_states") or ()
        if maps := [own for own in states if own.dim() == 4]:
            return maps
        return [_as_map(output["last_hidden_state"], [side // self._patch for side in shape])]


def any_size_options(network: nn.Module) -> dict[str, bool]:
    """Return the arguments with which a model of transformers takes other sizes than it was trained on."""
    name = "interpolate_pos_encoding"
    return {name: True} if name in inspect.signature(network.forward).parameters else {}


def _in_whole(shape: Sequence[int], patch: int) -> tuple[int, ...]:
    return tuple(-(-side // patch) * patch for side in shape)


def _as_map(tokens: Tensor, grid: Sequence[int]) -> Tensor:
    """A class token and the like stand before the patches."""
    return tokens[:, -grid[0] * grid[1] :].transpose(1, 2).reshape(tokens.shape[0], -1, *grid)
