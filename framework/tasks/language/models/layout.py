"""How a padded micro-batch goes through a causal model: packed into one row, or a sample a row.

With fixed shapes, tokens that nothing scores fill it up to one of a few sizes, and the samples' lengths are in tensors.
One CUDA graph then serves all micro-batches of that size. Nothing here asks the device for a value.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.tasks.language.models.packing import kernel_problem
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils import devices
from framework.utils.console import log

_LEAST_LONGEST = 1024  # The kernel gets a bound on a sample's length. A high one costs little, and seldom changes.


class Layout:
    def __init__(self, config: Any) -> None:
        self._config = config
        # It holds what is wrong with the GPU's kernel, by device and precision.
        self._problems: dict[Any, str | None] = {}

    def arrange(self, batch: Batch, dtype: torch.dtype, fixed_shapes: bool) -> dict[str, Any]:
        """`rows` holds the entries with a value for each token, and `arguments` the others that the network takes.

        `scored` has the rows and columns of the states that predict `targets`. `dtype` is what attention computes in.
        """
        rows, lengths = {"input_ids": batch["input_ids"], **batch.get("per_token", {})}, batch["text_lengths"]
        device, targets = batch["input_ids"].device, batch["targets"][batch["scored"]]
        shares = "shared_tokens" in batch and not fixed_shapes
        packs = batch["packed"] and (fixed_shapes or shares or min(lengths) < max(lengths))
        if packs and device.type == "cuda":
            packs = self._has_kernel(lengths, dtype, device)
        arranged = (_packed if packs else _padded)(rows, lengths, batch["scored"], fixed_shapes) | {"targets": targets}
        if packs and shares:
            arranged = _with_shared_prefixes(arranged, batch["shared_tokens"])
        # Padding comes last, so a causal mask hides it. Given one of four dimensions, the library makes none.
        arranged["arguments"]["attention_mask"] = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        return _with_unscored(arranged) if fixed_shapes else arranged

    def _has_kernel(self, lengths: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
        """Without the kernel for packed samples, a GPU computes padding faster than it makes a call for each sample."""
        if (device, dtype) not in self._problems:
            problem = self._problems[device, dtype] = kernel_problem(self._config, lengths, dtype, device)
            if problem and min(lengths) < max(lengths):
                log.info(f"Samples are padded, since {problem}.")
        return self._problems[device, dtype] is None


def _packed(
    rows: dict[str, Tensor], lengths: list[int], scored: tuple[Tensor, Tensor], fixed_shapes: bool
) -> dict[str, Any]:
    device, ends = rows["input_ids"].device, np.cumsum([0, *lengths])
    filling = round_up(int(ends[-1]), 256, 8) - int(ends[-1]) if fixed_shapes else 0
    owners = np.repeat(np.arange(len(lengths)), lengths)
    columns = np.arange(ends[-1]) - ends[owners]
    numbers = [owners, columns, np.append(ends, ends[-1] + filling)]
    sent = devices.send(torch.from_numpy(np.concatenate(numbers)), device)
    of_token, positions, sample_ends = sent.split(list(map(len, numbers)))

    def filled(values: Tensor) -> Tensor:
        return nn.functional.pad(values, (0, filling))[None]

    arguments: dict[str, Any] = {"position_ids": filled(positions)}
    if fixed_shapes or device.type == "cuda":
        longest = round_up(max(*lengths, filling), _LEAST_LONGEST, 1)
        arguments |= {"sample_ends": sample_ends.int(), "longest_sample": longest}
    else:
        arguments["sample_lengths"] = lengths
    return {
        "rows": {name: filled(values[of_token, positions]) for name, values in rows.items()},
        "arguments": arguments,
        "scored": (torch.zeros_like(scored[0]), sample_ends[scored[0]] + scored[1]),
    }


def _with_shared_prefixes(packed: dict[str, Any], shared: Sequence[Any]) -> dict[str, Any]:
    """Keep only the `computed` tokens of the row. Attention puts the others back, as `source_of` says."""
    source_of, computed, _ = shared
    own = {"position_ids": packed["arguments"]["position_ids"][:, computed], "shared_tokens": shared}
    return packed | {
        "rows": {name: values[:, computed] for name, values in packed["rows"].items()},
        "arguments": packed["arguments"] | own,
        "scored": (packed["scored"][0], source_of[packed["scored"][1]]),
    }


def _padded(
    rows: dict[str, Tensor], lengths: list[int], scored: tuple[Tensor, Tensor], fixed_shapes: bool
) -> dict[str, Any]:
    longest = max(lengths)
    filling = round_up(longest, 32, 4) - longest if fixed_shapes else 0
    # The filling is at position 0, since the model may have no more positions than the longest sample.
    positions = nn.functional.pad(torch.arange(longest, device=rows["input_ids"].device), (0, filling))
    return {
        "rows": {name: nn.functional.pad(values, (0, filling)) for name, values in rows.items()},
        "arguments": {"position_ids": positions[None], "longest_sample": longest + filling},
        "scored": scored,
    }


def round_up(size: int, least_step: int, steps: int) -> int:
    """Round up to one of `steps` sizes between two powers of two, which lie at least `least_step` apart."""
    step = max(least_step, 2 ** (size.bit_length() - 1) // steps) if size else least_step
    return max(1, -(-size // step)) * step


def _with_unscored(arranged: dict[str, Any]) -> dict[str, Any]:
    """The added places differ from each other, since a GPU sums the gradients of one place in turn."""
    (rows, columns), targets = arranged["scored"], arranged["targets"]
    count, width = arranged["rows"]["input_ids"].shape
    added = min(round_up(len(targets), 512, 4), count * width) - len(targets)
    places = torch.arange(added, device=targets.device)
    return arranged | {
        "scored": (torch.cat([rows, places // width]), torch.cat([columns, places % width])),
        "targets": nn.functional.pad(targets, (0, added), value=UNSCORED),
    }
