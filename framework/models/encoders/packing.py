"""Several texts in one row, so that a transformer computes almost no padding."""

from typing import Any

import torch
from torch import Tensor

from framework.models.pretrained import transformers_zoo

# The models that take positions, and a mask for each pair of tokens.
PACKABLE = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")


def run_packed(network: Any, input_ids: Tensor, mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
    """The last hidden states, as if each text had had its own row. Those of padding are zero."""
    mask = mask.bool()
    lengths = mask.sum(1).tolist()
    starts, rows = _first_fit(lengths, width := max(lengths))
    texts, columns = mask.nonzero(as_tuple=True)
    places = (torch.tensor(starts)[:, None] + mask.cumsum(1) - 1)[mask]

    def packed(values: Tensor, filling: int) -> Tensor:
        return torch.full((rows * width,), filling).index_put_((places,), values).view(rows, width)

    owners, positions = packed(texts, -1), positions_of(network, input_ids)[mask]
    segments = {} if token_type_ids is None else {"token_type_ids": packed(token_type_ids[mask], 0)}
    hidden: Tensor = network(
        input_ids=packed(input_ids[mask], 0),
        position_ids=packed(positions, 0),
        attention_mask=transformers_zoo.additive_mask(owners[:, :, None] == owners[:, None, :], network.dtype),
        **segments,
    ).last_hidden_state
    return hidden.new_zeros(*mask.shape, hidden.shape[2]).index_put((texts, columns), hidden.flatten(0, 1)[places])


def positions_of(network: Any, input_ids: Tensor) -> Tensor:
    """Return the position that the network would give each token of a padded batch."""
    if network.config.model_type.endswith("roberta"):  # It counts the tokens that are not its padding, from that id on.
        counted = input_ids != (first := network.config.pad_token_id)
        positions: Tensor = counted.cumsum(1) * counted + first
        return positions
    return torch.arange(input_ids.shape[1]).expand_as(input_ids)


def _first_fit(lengths: list[int], width: int) -> tuple[list[int], int]:
    """Return where each text starts, counted through all rows, and the number of rows. The longest go first."""
    starts, used = [0] * len(lengths), list[int]()
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        row = next((row for row, taken in enumerate(used) if taken + lengths[text] <= width), len(used))
        if row == len(used):
            used.append(0)
        starts[text] = row * width + used[row]
        used[row] += lengths[text]
    return starts, len(used)
