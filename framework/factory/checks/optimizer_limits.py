"""What some of torch's optimizers cannot take, said before training and with the remedy."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import lr_scheduler

from framework.config.instantiate import Component
from framework.config.schema import Training
from framework.contracts import implements
from framework.distributed.backends.base import Backend
from framework.errors import SettingError, abridge
from framework.optim.groups import Group
from framework.optim.scheduled import ScheduledOptimizer
from framework.step.train_module import TrainModule

_TAKE_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
# Torch documents its other schedulers by the epoch, and scripts step them by the update as often.
_WITH_ONE_INTERVAL = (lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR, lr_scheduler.ReduceLROnPlateau)


def groups_for_optimizer(entry: Component, groups: list[Group], root: TrainModule, backend: Backend) -> list[Group]:
    """Return the parameter groups in a form that the optimizer can take, or refuse it."""
    names = {id(parameter): name.removeprefix("model.") for name, parameter in root.named_parameters()}
    own = {names[id(p)]: p for group in groups for p in group.options["params"] if p.requires_grad}
    embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = [name for module in embeddings if module.sparse and (name := names.get(id(module.weight))) in own]
    is_torchs = getattr(entry.target, "__module__", "").startswith("torch.optim")
    if backend.shards_state and entry.target in (torch.optim.Adafactor, torch.optim.Rprop):
        raise SettingError(
            entry.key, f"{entry.path} cannot step sharded parameters. Choose another, or use backend=ddp."
        )
    if sparse and is_torchs and entry.target not in _TAKE_SPARSE:
        raise _split_up(entry, f"takes no sparse gradients, as {abridge(sparse, 3)} has", "SparseAdam", sparse)
    if entry.target is torch.optim.SparseAdam and embeddings and sparse and (dense := own.keys() - set(sparse)):
        raise _split_up(entry, f"takes only sparse gradients, unlike {abridge(sorted(dense), 3)}", "SparseAdam", sparse)
    if entry.target is not torch.optim.Muon:
        return groups
    if others := [name for name, parameter in own.items() if parameter.dim() != 2]:
        matrices = [name for name in own if name not in others]
        raise _split_up(entry, f"takes only matrices, and not {abridge(others, 4)}", "Muon", matrices)
    return [group.only(lambda parameter: parameter.dim() == 2) for group in groups]


def _split_up(entry: Component, problem: str, kind: str, taken: list[str | None] | list[str]) -> SettingError:
    key, modules = f"optimizers.{kind.lower()}", ",".join(map(str, taken[:4]))
    if len(taken) > 4:
        modules += ",..."
    remedy = f"{key}._target_=torch.optim.{kind} '{key}.modules=[{modules}]'"
    message = f"{entry.path} {problem}.\nKeep another for the rest, as in optimizer=adamw, and add {remedy}"
    return SettingError(entry.key, message)


def refuse_closures(
    named: Mapping[str, ScheduledOptimizer], root: TrainModule, settings: Training, backend: Backend
) -> None:
    """An optimizer with a closure runs the passes again, and reads all parameters as one vector."""
    obstacles = {
        "a second optimizer": len(named) > 1,
        "an update_rule with update()": implements(root.rule, "update"),
        "training.precision=fp16": settings.precision == "fp16",
        "a backend that shards, so use backend=ddp": backend.shards_state,
    }
    obstacle = next((name for name, holds in obstacles.items() if holds), None)
    for item in named.values():
        if item.needs_closure and obstacle:
            raise SettingError(item.key, f"needs a closure, which does not go with {obstacle}.")


def refuse_levelled_rates(groups: list[Group], optimizer: torch.optim.Optimizer) -> None:
    """A scheduler such as OneCycleLR sets each group's rate, whatever it was."""
    rates = {float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups}
    if len({group.scale for group in groups}) > 1 and len(rates) == 1 and rates != {0}:
        problem = "the scheduler gives every layer one rate. Choose one that scales the rates, such as warmup_cosine."
        key = "head_lr_multiplier" if max(group.scale for group in groups) > 1 else "layer_decay"
        raise SettingError(f"parameter_groups.{key}", f"{problem} Or set this key to null.")


def refuse_unsaid_interval(scheduler: Component | None) -> None:
    """A script says whether a scheduler counts epochs or updates by where it steps it. A config has to say so too."""
    if scheduler is None or "interval" in scheduler.spec or not isinstance(kind := scheduler.target, type):
        return
    if issubclass(kind, _WITH_ONE_INTERVAL) or "Plateau" in kind.__name__:
        return
    if issubclass(kind, lr_scheduler.CosineAnnealingLR) and scheduler.takes("T_max"):
        return  # It gets the run's length, in either unit.
    if kind.__module__.startswith((lr_scheduler.__name__, "torch.optim.swa_utils", "timm.scheduler")):
        key = f"{scheduler.key}.interval"
        raise SettingError(
            key,
            f"{scheduler.path} may count epochs or updates. Set {key}=epoch if a script would step it after each "
            f"epoch, as its library's documents do, or {key}=update.",
        )


def refuse_unfed_plateaus(named: Mapping[str, ScheduledOptimizer]) -> None:
    for item in named.values():
        if "Plateau" in type(item.scheduler).__name__ and not item.watches_validation:
            raise SettingError(item.scheduler_key, "has no step(metrics), so it would see none. Use scheduler=plateau.")
