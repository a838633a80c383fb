"""A segmenter or a detector has one list of classes, which every dataset that it trains on must share."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from framework.errors import SettingError, abridge


def check_classes(model: nn.Module, kind: type[Any], classes: Sequence[Any]) -> None:
    """Refuse a model whose parts of this `kind` would give a class's number another meaning than the dataset does."""
    if any(list(part.classes) != list(classes) for part in model.modules() if isinstance(part, kind)):
        raise SettingError(
            "model",
            f"its classes are not those of the dataset, {abridge(classes)}. Leave model.classes unset. In a mixture, "
            "every part needs the same classes, in the same order.",
        )
