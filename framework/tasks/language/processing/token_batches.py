"""Joining the items of a language model. Lengths and positions come with them, so that no GPU is asked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.data.processors.base import Item

UNSCORED = -100
_LISTED = ("id", "prompt", "references", "noise_key")


def collate_tokens(items: Sequence[Item], packed: bool, shares_prefixes: bool = False) -> dict[str, Any]:
    """`targets` holds each position's next token. Padding is never attended to, so any token can stand for it."""
    batch: dict[str, Any] = {name: [item[name] for item in items] for name in _LISTED if name in items[0]}
    lengths = [len(item["input_ids"]) for item in items]
    batch["input_ids"] = pad_sequence([item["input_ids"] for item in items], True)
    batch["text_mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch |= {"text_lengths": lengths, "packed": packed}
    if "targets" in items[0]:
        batch["targets"] = pad_sequence([item["targets"] for item in items], True, UNSCORED)
        batch["scored"] = (batch["targets"] != UNSCORED).nonzero(as_tuple=True)
    if kinds := {name: row for item in items for name, row in item.get("per_token", {}).items()}:
        batch["per_token"] = {
            name: pad_sequence(
                [item.get("per_token", {}).get(name, like.new_zeros(len(item["input_ids"]))) for item in items], True
            )
            for name, like in kinds.items()
        }
    if seen := [item["vision"] for item in items if "vision" in item]:
        batch["vision"] = {name: _joined([own[name] for own in seen]) for name in seen[0]}
    elif packed and shares_prefixes:  # The tokens of two images are alike, whatever those show.
        batch["shared_tokens"] = _shared_tokens(items)
    return batch


def _shared_tokens(items: Sequence[Item]) -> tuple[Tensor, Tensor, list[int]]:
    """Number the items' distinct prefixes, each of which is computed at the first token that ends it.

    Return the number for each token, the places of those first tokens, and how many of them each item has.
    """
    known: dict[tuple[int, int], int] = {}
    numbers, counts = [], []
    for item in items:
        prefix, before = -1, len(known)
        for token in item["input_ids"].tolist():
            numbers.append(prefix := known.setdefault((prefix, token), len(known)))
        counts.append(len(known) - before)
    return torch.tensor(numbers), torch.from_numpy(np.unique(numbers, return_index=True)[1]), counts


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along the first dimension. Images may differ in their number of tiles, which transformers fills with zeros."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined, start = tensors[0].new_zeros(sum(map(len, tensors)), *shape), 0
    for tensor in tensors:
        joined[(slice(start, start := start + len(tensor)), *map(slice, tensor.shape[1:]))] = tensor
    return joined
