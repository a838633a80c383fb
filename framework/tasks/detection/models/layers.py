"""Changes to a detector's layers: its normalisation, and the classes of its head."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from framework.errors import abridge
from framework.models.pretrained.sources import note_source
from framework.targets.classes import rows_among
from framework.utils.console import log

_NOISE = 0.1  # A new class starts as the mean of the known ones, plus noise of this share of their spread.


@torch.no_grad()
def replace_batch_norm(network: nn.Module, group_norm: bool) -> None:
    """BatchNorm would tie an image's result to its neighbours. Pretrained statistics are frozen in its place."""
    from torchvision.ops import FrozenBatchNorm2d  # It takes seconds.

    for name, layer in list(network.named_modules()):
        if type(layer) in (nn.BatchNorm2d, FrozenBatchNorm2d):
            network.set_submodule(name, _group_norm(layer) if group_norm else _frozen(layer, FrozenBatchNorm2d))
        elif isinstance(layer, nn.BatchNorm2d):  # timm's kind has an activation inside.
            layer.eval()


def _group_norm(layer: nn.Module) -> nn.Module:
    channels = len(layer.state_dict()["weight"])
    return nn.GroupNorm(math.gcd(channels, max(1, channels // 2), 8), channels)


def _frozen(layer: nn.Module, kind: type) -> nn.Module:
    """The variance takes in the epsilon, which torchvision sets only when it loads pretrained weights."""
    state = {name: value for name, value in layer.state_dict().items() if name != "num_batches_tracked"}
    frozen: nn.Module = kind(len(state["weight"]), eps=0)
    frozen.load_state_dict(state | {"running_var": state["running_var"] + layer.eps})
    return frozen


def labels_for(name: str, known: Sequence[str], classes: Sequence[str], reserved: int) -> tuple[list[str], int]:
    """Return the names of a pretrained head's outputs for these classes, and how many of its own it keeps.

    If it knows any of the classes, it keeps all its outputs, since a softmax would give their share to the others.
    Otherwise it keeps only the `reserved` ones, such as the background.
    """
    labels, new = list(known), []
    for own in classes:
        rows = [known.index(own)] if own in known else rows_among(known, [own])
        if rows and (labels[rows[0]] == own or labels[rows[0]] not in classes):
            labels[rows[0]] = own
        else:
            new.append(own)
    if new:
        log.info(f"{name} knows {len(classes) - len(new)} of the {len(classes)} classes. New are {abridge(new)}.")
    kept = len(known) if len(new) < len(classes) else reserved
    return labels[:kept] + new, kept


@torch.no_grad()
def resize_head(
    parameters: Iterable[nn.Parameter], known: int, kept: int, total: int, groups: int = 1, extra: int = 0
) -> None:
    """Give each parameter rows for `total` classes in place of the `known` ones, of which the first `kept` stay.

    The rows repeat in `groups`, as for each anchor. Some heads have an `extra` row at the end, as for no object.
    """
    for parameter in parameters if (kept, total) != (known, known) else ():
        rows = parameter.reshape(groups, known + extra, -1)
        spread, mean = torch.std_mean(rows[:, :known], dim=1, keepdim=True, correction=0)
        new = mean + _NOISE * spread.clamp(min=1e-3) * torch.randn(groups, total - kept, rows.shape[2])
        parameter.data = torch.cat([rows[:, :kept], new, rows[:, known:]], 1).reshape(-1, *parameter.shape[1:])
        note_source([parameter], None)
