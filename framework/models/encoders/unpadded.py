"""An encoder's pass with no padding at all: the texts lie end to end in one row, and each attends to itself alone."""

import functools
from typing import Any

import torch
from torch import Tensor

from framework.models.encoders.packing import PACKABLE, positions_of
from framework.models.pretrained import transformers_zoo

_NAME = "lockstep_end_to_end"


def prepare(network: Any) -> bool:
    """Let the network serve `run_end_to_end`, if it can. Called in the usual way, it attends as before."""
    config, library = network.config, transformers_zoo.library()
    if config.model_type not in PACKABLE or not transformers_zoo.takes_whole_mask(config):
        return False
    library.AttentionInterface.register(_NAME, functools.partial(_attend, library.AttentionInterface()["sdpa"]))
    library.AttentionMaskInterface.register(_NAME, library.AttentionMaskInterface()["sdpa"])
    config._attn_implementation = _NAME  # noqa: SLF001 - transformers reads it there.
    return True


def run_end_to_end(network: Any, input_ids: Tensor, mask: Tensor) -> Tensor:
    """Return the last hidden states, or a head's logits, as if each text had had its own row. Padding gets zeros."""
    lengths, order = mask.sum(1).sort(stable=True)
    texts, columns = mask[order].nonzero(as_tuple=True)
    places = order[texts], columns
    groups = list(zip(*(own.tolist() for own in lengths.unique_consecutive(return_counts=True)), strict=True))
    inputs = {"input_ids": input_ids[places][None], "position_ids": positions_of(network, input_ids)[places][None]}
    hidden: Tensor = network(**inputs, length_groups=groups)[0][0]
    return hidden.new_zeros(*mask.shape, hidden.shape[1]).index_put_(places, hidden)


def _attend(
    sdpa: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    length_groups: list[tuple[int, int]] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`length_groups` has each length with its number of texts, which make a batch that needs no mask."""
    if length_groups is None:
        return sdpa(module, query, key, value, attention_mask, **options)[0], None
    sizes, outputs = [length * count for length, count in length_groups], []
    pieces = (part.squeeze(0).transpose(0, 1).split(sizes) for part in (query, key, value))
    for (length, count), *parts in zip(length_groups, *pieces, strict=True):
        batch = (part.unflatten(0, (count, length)).transpose(1, 2) for part in parts)
        outputs.append(sdpa(module, *batch, None, **options)[0].flatten(0, 1))
    return torch.cat(outputs)[None], None
