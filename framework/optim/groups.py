"""Which optimizer each parameter belongs to, and in which group: by its rate, and by whether it decays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from framework.errors import SettingError, suggest
from framework.optim.layers import depths_below_top


class Group(NamedTuple):
    owner: str  # Its key in `parameter_groups.lr`, or "".
    options: dict[str, Any]  # As an optimizer takes them.
    scale: float = 1.0  # It multiplies the group's rate, and comes from `layer_decay` and `head_lr_multiplier`.

    def only(self, keeps: Callable[[nn.Parameter], bool]) -> "Group":
        return self._replace(options=self.options | {"params": list(filter(keeps, self.options["params"]))})


def parameter_groups(
    model: nn.Module,
    others: Sequence[nn.Parameter],
    rates: Mapping[str, float],
    no_decay: bool,
    layer_decay: float | None = None,
    multipliers: Mapping[str, float] | None = None,
) -> list[Group]:
    """Make one group for each pair of rate and decay. Any group with the optimizer's own settings comes first.

    `multipliers` scales the rates of the parameters that it names, unless `rates` gives them one of their own.
    """
    known = names_in(model)
    if unknown := rates.keys() - known:
        name = min(unknown)
        raise SettingError(f"parameter_groups.lr.{name}", f"the model has no such submodule. {suggest(name, known)}")
    in_norms = {
        id(p) for module in model.modules() if "Norm" in type(module).__name__ for p in module.parameters(False)
    }
    depths = depths_below_top(model) if layer_decay else {}
    groups: dict[tuple[str, float, int, bool], list[nn.Parameter]] = {}
    for name, parameter in (*model.named_parameters(), *(("", parameter) for parameter in others)):
        owner = longest_match(name, rates)
        exempt = no_decay and (parameter.dim() <= 1 or id(parameter) in in_norms)
        multiplier = 1.0 if owner else (multipliers or {}).get(name, 1.0)
        groups.setdefault((owner, multiplier, depths.get(parameter, 0), exempt), []).append(parameter)
    return [
        Group(
            owner,
            {"params": members} | ({"lr": rates[owner]} if owner else {}) | _decay(exempt),
            multiplier * (layer_decay or 1.0) ** depth,
        )
        for (owner, multiplier, depth, exempt), members in sorted(groups.items(), key=lambda item: item[0])
    ]


def is_below(name: str, part: str) -> bool:
    return f"{name}.".startswith(f"{part}.")


def longest_match(name: str, parts: Iterable[str]) -> str:
    """Return the innermost of the submodules that hold `name`, or "" if none does."""
    return max((part for part in parts if is_below(name, part)), key=len, default="")


def _decay(exempt: bool) -> dict[str, Any]:
    return {"weight_decay": 0.0} if exempt else {}


def claim_parameters(root: nn.Module, patterns: Mapping[str, Sequence[str]]) -> dict[int, str]:
    """Parameter's id -> optimizer's name. A pattern names a part of the model, or of `losses` or `rule`."""
    model = root.get_submodule("model")
    in_model = dict(model.named_parameters(remove_duplicate=False))
    outside = {name: p for name, p in root.named_parameters(remove_duplicate=False) if not name.startswith("model.")}
    claims: dict[int, str] = {}
    for optimizer, own in patterns.items():
        key = f"optimizers.{optimizer}.modules"
        for pattern in own:
            if not (found := _matching(pattern, in_model) or _matching(pattern, outside)):
                known = names_in(model) | {name for name in names_in(root) if not name.startswith("model")}
                advice = "Leave it out." if pattern in known else suggest(pattern, known)
                raise SettingError(key, f"'{pattern}' names no parameter of the model. {advice}")
            for name, parameter in found.items():
                if (first := claims.setdefault(id(parameter), optimizer)) != optimizer:
                    message = f"{name} already belongs to optimizers.{first}, and a parameter has one optimizer."
                    raise SettingError(key, f"{message} Narrow the modules of either.")
    return claims


def _matching(pattern: str, parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {
        name: p for name, p in parameters.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def names_in(module: nn.Module) -> set[str]:
    return {name for name, _ in (*module.named_modules(), *module.named_parameters())} - {""}
