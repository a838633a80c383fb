"""What `auto` becomes for Adam's learning rate, and which layers need a higher one since they are new."""

from collections.abc import Collection, Mapping

from torch import nn

from framework.models.pretrained.sources import is_noted, source_of
from framework.optim.groups import longest_match
from framework.step.train_module import TrainModule

FROM_SCRATCH = 1e-3  # Adam's own default. It suits adapters and new heads too.
FOR_TRANSFORMERS = 2e-5
FOR_IMAGE_BACKBONES = 1e-4  # This is for the models of timm and torchvision.


def starting_rate(
    train_module: TrainModule, parameters: Collection[nn.Parameter], own_rates: Mapping[str, float]
) -> float:
    """A fine-tuning rate if it would be the rate of pretrained weights, which the usual one would ruin.

    `parameters` are the optimizer's, and `own_rates` is `parameter_groups.lr`.
    """
    factor: float = getattr(train_module.rule, "starting_rate_factor", 1)
    return float(f"{factor * _usual_rate(train_module, parameters, own_rates):g}")


def _usual_rate(
    train_module: TrainModule, parameters: Collection[nn.Parameter], own_rates: Mapping[str, float]
) -> float:
    model = train_module.model
    if train_module.adapters:
        return FROM_SCRATCH
    trained = {
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter in parameters and not longest_match(name, own_rates)
    }
    pretrained = {parameter for parameter in trained if source_of(parameter)} | (trained & _loaded_by_user(model))
    of_transformers = (module for module in model.modules() if type(module).__module__.startswith("transformers."))
    if any(parameter in pretrained for module in of_transformers for parameter in module.parameters()):
        return FOR_TRANSFORMERS
    return FOR_IMAGE_BACKBONES if pretrained else FROM_SCRATCH


def new_parameters(model: nn.Module) -> list[str]:
    """Name the parameters that start from scratch, if pretrained ones are trained beside them."""
    loaded = _loaded_by_user(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    new = [name for name, parameter in trained.items() if not source_of(parameter) and parameter not in loaded]
    return new if len(new) < len(trained) else []


def _loaded_by_user(module: nn.Module) -> set[nn.Parameter]:
    """Return the parameters from a `from_pretrained` in the user's own code. Shipped models note their networks."""
    if getattr(module, "name_or_path", None):
        return set() if any(map(is_noted, module.parameters())) else set(module.parameters())
    return set().union(*map(_loaded_by_user, module.children()))
