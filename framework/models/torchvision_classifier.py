"""Any of torchvision's classifiers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from framework.models.pretrained import torchvision_zoo


class TorchvisionClassifier(nn.Module):
    """Builds any of torchvision's classifiers, with a last layer for the dataset's classes.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        name: The model's name in torchvision, such as `resnet18`.
        weights: The pretrained weights, such as `DEFAULT`. With `null`, the model starts from scratch.
        options: Further arguments for torchvision's builder.
    """

    accepts_lora = graph_safe = channels_last = True

    def __init__(
        self, num_classes: int, name: str, weights: str | None = None, options: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        classes = {"num_classes": num_classes} if weights is None else {}
        self.network, self._options = torchvision_zoo.build(name, weights, (options or {}) | classes)
        if weights is not None:
            _replace_last_layer(self.network, num_classes)

    check_arguments = staticmethod(torchvision_zoo.check)
    checkpoint_decides = staticmethod(torchvision_zoo.checkpoint_decides)

    @staticmethod
    def data_needs(name: str, weights: str | None = None) -> dict[str, dict[str, Any]]:
        return torchvision_zoo.data_needs(name, weights) | {"label": {}}

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"scores": self.network(batch["image"])}

    def export_arguments(self) -> dict[str, Any]:
        return {"weights": None, "options": self._options}


def _replace_last_layer(network: nn.Module, num_classes: int) -> None:
    name, layer = [item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)][-1]
    if isinstance(layer, nn.Linear):
        network.set_submodule(name, nn.Linear(layer.in_features, num_classes))
    elif isinstance(layer, nn.Conv2d):  # SqueezeNet
        network.set_submodule(name, nn.Conv2d(layer.in_channels, num_classes, 1))
