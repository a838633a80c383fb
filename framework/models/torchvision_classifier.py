"""Any of torchvision's classifiers."""

from collections.abc import Mapping
from typing import Any

import torchvision
from torch import Tensor, nn

from framework.errors import suggest

# These two return extra outputs in training unless told otherwise.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


class TorchvisionClassifier(nn.Module):
    """The model `name`, with a last layer for `num_classes`. `weights` names pretrained ones, such as DEFAULT."""

    graph_safe = channels_last = True

    def __init__(self, num_classes: int, name: str, weights: str | None = None) -> None:
        super().__init__()
        self.check_arguments(name=name, weights=weights)
        if weights is None:
            options = {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}
            self.network = torchvision.models.get_model(name, num_classes=num_classes, **options)
        else:
            self.network = torchvision.models.get_model(name, weights=weights)
            _replace_last_layer(self.network, num_classes)

    @staticmethod
    def check_arguments(name: str, weights: str | None = None) -> None:
        names = torchvision.models.list_models(module=torchvision.models)
        if name not in names:
            raise ValueError(f"torchvision has no classifier '{name}'. {suggest(name, names)}")
        known = torchvision.models.get_model_weights(name).__members__
        if weights is not None and weights not in known:
            raise ValueError(f"{name} has no weights '{weights}'. {suggest(weights, known)}")

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        output = self.network(batch["image"])
        return {"scores": getattr(output, "logits", output)}


def _replace_last_layer(network: nn.Module, num_classes: int) -> None:
    name, layer = [item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)][-1]
    if isinstance(layer, nn.Linear):
        network.set_submodule(name, nn.Linear(layer.in_features, num_classes))
    elif isinstance(layer, nn.Conv2d):  # SqueezeNet
        network.set_submodule(name, nn.Conv2d(layer.in_channels, num_classes, 1))
