"""Building torchvision's models by name, so that one with pretrained weights can be built again without them."""

from typing import Any

import torch
from torch import Tensor

from framework.data.builder import Needs
from framework.errors import suggest
from framework.models.pretrained import images
from framework.models.pretrained.sources import Source, note_source
from framework.utils.pretrained import explaining_downloads

# These two return extra outputs in training unless told otherwise, and their pretrained weights want other inputs.
_INCEPTIONS = ("googlenet", "inception_v3")


def _models() -> Any:
    import torchvision  # It takes seconds.

    return torchvision.models


def check(name: str, weights: str | None = None, options: dict[str, Any] | None = None) -> None:
    names = _models().list_models(module=_models())
    if name not in names:
        raise ValueError(f"torchvision has no classifier '{name}'. {suggest(name, names)}")
    known = _models().get_model_weights(name).__members__
    if weights is not None and weights not in known:
        raise ValueError(f"{name} has no weights '{weights}'. {suggest(weights, known)}")
    if "pretrained" in (options or {}):
        raise ValueError("options.pretrained is not passed on. Set weights=DEFAULT.")


def data_needs(name: str, weights: str | None = None) -> Needs:
    if weights is None:
        return {"image": {}}
    preset = _models().get_model_weights(name)[weights].transforms()
    return {"image": {"size": preset.crop_size[0], "mean": preset.mean, "std": preset.std}}


def checkpoint_decides(name: str, weights: str | None = None) -> dict[str, Any]:
    if weights is None:
        return {}
    wanted = images.of_torchvision(_models().get_model_weights(name)[weights].transforms())
    return {"name": f"{name} ({weights})", "needs": {"image": wanted}, "arguments": {}}


def build(name: str, weights: str | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """The network, and the options that give the same one without `weights`."""
    check(name, weights, options)
    options = dict(options or {})
    if weights is None:
        options |= {"aux_logits": False, "init_weights": True} if name in _INCEPTIONS else {}
        return _models().get_model(name, weights=None, **options), options
    with explaining_downloads(f"{name} ({weights})"):
        network = _models().get_model(name, weights=weights, **options)
    note_source(network.parameters(), Source(None, name))
    if name in _INCEPTIONS:
        network.aux_logits, network.AuxLogits = False, None
    implied = {key: getattr(network, key) for key in ("transform_input", "image_size") if hasattr(network, key)}
    return network, options | implied


def as_inception_input(image: Tensor) -> Tensor:
    """Turn an image with ImageNet's mean and deviation into the range from -1 to 1."""
    statistics = zip(image.unbind(1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    return torch.stack([(channel * std + mean) * 2 - 1 for channel, mean, std in statistics], 1)
