"""Whether a model has layers whose result depends on how a batch is divided."""

from typing import Any

from torch import nn

from framework.distributed.sync_batchnorm import BATCH_NORMS
from framework.factory.components import Components
from framework.step.train_module import TrainModule


def noise_in(root: TrainModule, components: Components) -> list[str]:
    """What is known to give another result with other micro-batches."""
    transforms = components.group("batch_transforms").values()
    causes = {
        "dropout": has_dropout(root),
        "BatchNorm": has_batch_norm(root),
        "gradient hooks": any(own._backward_hooks for own in root.parameters()),  # noqa: SLF001 - Torch cannot list hooks.
        "an update rule that draws noise": getattr(root.rule, "draws_noise", False),
        "a batch transform of your own": any(not entry.path.startswith("framework.") for entry in transforms),
    }
    return [name for name, holds in causes.items() if holds]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BATCH_NORMS) and module.training for module in model.modules())


def has_dropout(model: nn.Module) -> bool:
    def rate(module: nn.Module) -> Any:
        if not module.training:  # Frozen.
            return 0
        if any(word in type(module).__name__ for word in ("Drop", "StochasticDepth")):
            return getattr(module, "p", getattr(module, "drop_prob", 1))
        return getattr(module, "dropout", getattr(module, "attention_dropout", 0))  # Attention and recurrent layers.

    return any(isinstance(rate(module), int | float) and rate(module) > 0 for module in model.modules())
