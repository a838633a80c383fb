"""Keeping the meaning of a pretrained classifier's outputs."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from framework.errors import abridge
from framework.targets.classes import rows_among
from framework.utils.console import log


def names_of(config: Any) -> list[str]:
    """Empty where they are the library's stand-ins."""
    names = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


@torch.no_grad()
def match_head(network: Any, name: str, classes: Sequence[Any]) -> None:
    """Give the head's rows the dataset's order. Classes that are called 0, 1, ... mean the rows of those numbers."""
    theirs, count = names_of(network.config), network.config.num_labels
    heads = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.out_features == count]
    if count != len(classes) or not heads:
        return
    if rows := rows_among(theirs, classes) or rows_among(range(count), classes):
        for parameter in heads[-1].parameters():
            parameter.copy_(parameter[rows])
    elif theirs:
        pairs = abridge((f"{ours} for {own}" for ours, own in zip(classes, theirs, strict=True)), 4)
        log.warning(f"The head of {name} has other classes, and starts with {pairs}. dataset.classes sets this order.")
    network.config.id2label = dict(enumerate(map(str, classes)))
    network.config.label2id = {str(label): number for number, label in enumerate(classes)}
