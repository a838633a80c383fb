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


def last_layer(network: Any) -> nn.Linear | None:
    """Return the layer that gives a classifier's scores."""
    layers = [own for own in network.modules() if isinstance(own, nn.Linear)]
    return next((own for own in reversed(layers) if own.out_features == network.config.num_labels), None)


def widen_head(network: Any) -> None:
    """Turn a reranker's one score into those of two classes. The first is 0, so their softmax is its sigmoid."""
    head = last_layer(network)
    assert head
    for parameter in head.parameters():
        parameter.data = torch.cat([torch.zeros_like(parameter), parameter.data])
    head.out_features = network.num_labels = network.config.num_labels = 2


@torch.no_grad()
def match_head(network: Any, name: str, classes: Sequence[Any]) -> None:
    """Give the head's rows the dataset's order. Classes that are called 0, 1, ... mean the rows of those numbers."""
    theirs, count = names_of(network.config), network.config.num_labels
    if count != len(classes) or not (head := last_layer(network)):
        return
    if rows := rows_among(theirs, classes) or rows_among(range(count), classes):
        for parameter in head.parameters():
            parameter.copy_(parameter[rows])
    elif theirs:
        pairs = abridge((f"{ours} for {own}" for ours, own in zip(classes, theirs, strict=True)), 4)
        log.warning(f"The head of {name} has other classes, and starts with {pairs}. dataset.classes sets this order.")
    network.config.id2label = dict(enumerate(map(str, classes)))
    network.config.label2id = {str(label): number for number, label in enumerate(classes)}
