"""Which library a video model's name belongs to, and what its weights want of a clip."""

import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import nn

from framework.errors import suggest
from framework.models.pretrained import images, labels, transformers_zoo
from framework.models.pretrained.sources import Source, note_source
from framework.targets.classes import rows_among
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads

_TORCHVISION_FRAMES = 16
_OF_ANY_SHAPE = ("videomae", "vjepa2")  # They compute the embeddings of their positions, and store none.


class Choice(NamedTuple):
    kind: Literal["torchvision", "timm", "video", "image"]  # The last two are models of transformers.
    name: str | None
    pretrained: bool
    config: Any  # That of transformers, or the arguments for another library's builder.


def choose(name: str | None, pretrained: bool, config: dict[str, Any] | None, architecture: str | None) -> Choice:
    """A name on the hub has a slash, and those of torchvision and timm have none."""
    if listed := architecture or (name if name and "/" not in name and not os.path.isdir(name) else None):
        models = optional("torchvision").models
        if "pretrained" in (config or {}):
            raise ValueError("config.pretrained is not passed on. Set pretrained.")
        is_video = listed in (known := models.list_models(module=models.video))
        if not is_video and not optional("timm").is_model(listed):
            raise ValueError(f"neither timm nor torchvision's video models have '{listed}'. {suggest(listed, known)}")
        return Choice("torchvision" if is_video else "timm", listed, pretrained and not architecture, config or {})
    if not name and "model_type" not in (config or {}):
        raise ValueError("it needs a name or, for a new model of transformers, config.model_type.")
    given = transformers_zoo.make_config(name, config, {})
    if type(given) in transformers_zoo.library().MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING:
        return Choice("video", name, bool(name and pretrained), given)
    vision = getattr(given, "vision_config", given)
    if not (hasattr(vision, "num_channels") or hasattr(vision, "image_size") or given.model_type == "timm_wrapper"):
        raise ValueError(f"{given.model_type} is a model of neither videos nor images.")
    return Choice("image", name, bool(name and pretrained), given)


def usual_shape(choice: Choice) -> dict[str, Any]:
    """Return the frames and the size for which a model of torchvision or transformers was made."""
    if choice.kind == "torchvision":
        return {"frames": _TORCHVISION_FRAMES, "size": _weights(choice).transforms().crop_size[0]}
    config = getattr(choice.config, "vision_config", choice.config)
    shape = {"frames": getattr(config, "num_frames", None), "size": getattr(config, _size_key(config), None)}
    return {name: value for name, value in shape.items() if isinstance(value, int)}


def wanted_by_weights(choice: Choice) -> images.Wanted:
    if choice.kind == "torchvision":
        return images.of_torchvision_video(_weights(choice).transforms())
    if choice.kind == "video":
        return images.of_transformers_video(str(choice.name))
    return images.of_transformers(str(choice.name), choice.config)


def classes_of(choice: Choice) -> list[str]:
    if choice.kind == "torchvision":
        return list(_weights(choice).meta["categories"])
    return labels.names_of(choice.config) if choice.kind == "video" else []


def build_torchvision(choice: Choice, outputs: int | None, classes: Sequence[Any]) -> nn.Module:
    """Without `outputs`, the network gives what its last layer would read."""
    with explaining_downloads(str(choice.name)):
        weights = _weights(choice) if choice.pretrained else None
        network: nn.Module = optional("torchvision").models.get_model(choice.name, weights=weights, **choice.config)
    note_source(network.parameters(), Source(None, str(choice.name)) if weights else None)
    if outputs and weights and rows_among(classes_of(choice), classes) == list(range(len(classes_of(choice)))):
        return network
    path, last = [item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv3d)][-1]
    if not outputs:
        network.set_submodule(path, nn.Identity())
    elif isinstance(last, nn.Linear):
        network.set_submodule(path, nn.Linear(last.in_features, outputs))
    else:  # S3D
        network.set_submodule(path, nn.Conv3d(last.weight.shape[1], outputs, 1))
    return network


def build_transformers(choice: Choice, shape: Sequence[int], outputs: int | None, classes: Sequence[Any]) -> Any:
    """Without `outputs`, the logits of a video model are what its last layer would read."""
    config, name = choice.config, choice.name
    if choice.kind == "image":
        network = transformers_zoo.build("AutoModel", name, config, choice.pretrained)
        return getattr(network, "vision_model", network)
    usual = usual_shape(choice)
    if (own := {"frames": shape[0], "size": shape[-1]}).items() - usual.items():
        if choice.pretrained and config.model_type not in _OF_ANY_SHAPE:
            keys = " and ".join(f"dataset.video_processor.{key}={value}" for key, value in usual.items())
            raise ValueError(f"the weights of {name} hold positions for one shape of clip. Set {keys}.")
        config.update({"num_frames": own["frames"], _size_key(config): own["size"]})
    config.num_labels = outputs or config.num_labels
    network = transformers_zoo.build("AutoModelForVideoClassification", name, config, choice.pretrained)
    if not outputs:
        network.classifier = nn.Identity()
    elif choice.pretrained and classes:
        labels.match_head(network, str(name), classes)
    return network


def _weights(choice: Choice) -> Any:
    return optional("torchvision").models.get_model_weights(choice.name).DEFAULT


def _size_key(config: Any) -> str:
    return "crop_size" if hasattr(config, "crop_size") else "image_size"
