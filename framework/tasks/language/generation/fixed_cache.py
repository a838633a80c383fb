"""Keys and values in memory of a fixed size, written at a place that is on the device.

The cache is kept by the attention function and not by the network, which then runs as it does in training.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from framework.models.pretrained import transformers_zoo

_NAME = "lockstep_cached"


class FixedCache:
    def __init__(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self._layers: dict[int, Tensor] = {}  # Each of (2, rows, heads, columns, width).

    def of(self, layer: int, like: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = like.new_zeros(2, self._rows, like.shape[1], self._columns, like.shape[3])
        return self._layers[layer]

    def clear(self) -> None:
        """A mask hides any number that an earlier batch left, but not a NaN."""
        for memory in self._layers.values():
            memory.zero_()

    def move_row(self, source: int, target: int) -> None:
        for memory in self._layers.values():
            memory[:, target].copy_(memory[:, source])


@dataclass
class PromptAttention:
    """Attention for whole prompts, which fill the cache's first columns."""

    cache: FixedCache
    is_text: Tensor | None  # None where no row is padded.
    copies: int = 1  # Each prompt fills this many rows of the cache.
    _masks: dict[int | None, Tensor | None] = field(default_factory=dict)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        rows, _, width, _ = key.shape
        for memory, new in zip(self.cache.of(module.layer_idx, value), (key, value), strict=True):
            memory[: rows * self.copies].unflatten(0, (rows, self.copies))[..., :width, :].copy_(new[:, None])
        if (window := options.get("sliding_window")) not in self._masks:
            self._masks[window] = self._mask(width, window, key.device)
        sdpa = transformers_zoo.library().AttentionInterface()["sdpa"]
        output: Tensor = sdpa(module, query, key, value, self._masks[window], **options)[0]
        return output

    def _mask(self, width: int, window: int | None, device: torch.device) -> Tensor | None:
        if self.is_text is None and width <= (window or width):
            return None
        mask = torch.ones(1, 1, width, width, dtype=torch.bool, device=device).tril().triu(1 - (window or width))
        if self.is_text is None:
            return mask
        # Padding sees itself, since a token that sees nothing may become NaN.
        return (mask & self.is_text[:, None, None]) | torch.eye(width, dtype=torch.bool, device=device)


@dataclass
class TokenAttention:
    """Attention for one more token a row, at the column `place`."""

    cache: FixedCache
    is_text: Tensor
    place: Tensor
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        (rows, heads, _, width), columns = query.shape, self.is_text.shape[1]
        keys, values = self.cache.of(module.layer_idx, value)[:, :rows]
        put(keys, 2, self.place, key.to(keys.dtype))
        put(values, 2, self.place, value)
        if (window := options.get("sliding_window")) not in self._masks:
            self._masks[window] = self._mask(window, keys.dtype)
        # Heads that share keys go through as more queries, so that the cache is never repeated.
        grouped = query.to(keys.dtype).reshape(rows, keys.shape[1], -1, width)
        output = nn.functional.scaled_dot_product_attention(
            grouped, keys[:, :, :columns], values[:, :, :columns], self._masks[window], scale=options.get("scaling")
        )
        return output.reshape(rows, 1, heads, width)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the mask as numbers to add, which each layer would otherwise make anew."""
        seen = self.is_text
        if window:
            seen = seen & (torch.arange(seen.shape[1], device=seen.device) > self.place - window)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -math.inf)[:, None, None]


def put(target: Tensor, dimension: int, place: Tensor, values: Tensor) -> None:
    """One place has no order of writes, so it needs no deterministic kernel, which would sort."""
    if target.is_cpu or not torch.are_deterministic_algorithms_enabled():
        target.index_copy_(dimension, place, values)
        return
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")  # use_deterministic_algorithms() would import the compiler.
    try:
        target.index_copy_(dimension, place, values)
    finally:
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def cached_attention(network: Any) -> Iterator[None]:
    """Within it, the network takes one of the two attentions above as `attend`."""
    transformers_zoo.library().AttentionInterface.register(_NAME, _attend)
    config = network.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, _NAME  # noqa: SLF001 - transformers reads it there.
    try:
        yield
    finally:
        config._attn_implementation = before  # noqa: SLF001 - transformers reads it there.


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, attend: Any, **options: Any
) -> tuple[Tensor, None]:
    return attend(module, query, key, value, **options), None
