"""Parameter groups: a rate for each submodule, and no weight decay on biases and norms."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from framework.errors import ConfigError, suggest


def parameter_groups(
    model: nn.Module, losses: nn.Module, rates: Mapping[str, float], no_decay: bool
) -> list[dict[str, Any]]:
    """One group for each pair of rate and decay. The group with the optimizer's own settings, if any, is first."""
    known = {name for name, _ in (*model.named_modules(), *model.named_parameters())} - {""}
    for name in rates.keys() - known:
        raise ConfigError(f"parameter_groups.lr.{name}: the model has no such submodule. {suggest(name, known)}")
    in_norms = {
        id(p) for module in model.modules() if "Norm" in type(module).__name__ for p in module.parameters(False)
    }
    groups: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for name, parameter in (*model.named_parameters(), *(("", parameter) for parameter in losses.parameters())):
        owner = max((prefix for prefix in rates if f"{name}.".startswith(f"{prefix}.")), key=len, default="")
        exempt = no_decay and (parameter.dim() <= 1 or id(parameter) in in_norms)
        groups.setdefault((owner, exempt), []).append(parameter)
    return [
        {"params": members} | ({"lr": rates[owner]} if owner else {}) | ({"weight_decay": 0.0} if exempt else {})
        for (owner, exempt), members in sorted(groups.items(), key=lambda item: item[0])
    ]
