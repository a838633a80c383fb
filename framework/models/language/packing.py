"""Samples that lie end to end in one row, each attending to itself alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framework.models import transformers_zoo
from framework.utils import devices

# Tokens meet only in attention, through the library's interface, and positions come from `position_ids`.
PACKABLE = (
    *("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma", "gemma3_text", "olmo2", "phi", "smollm3", "granite", "cohere"),
)
_WITH_IMAGES = ("idefics3", "smolvlm", "llava")  # They only put an image's vectors in the place of its tokens.
_NAME = "lockstep_packed"


def prepare_packing(network: Any) -> bool:
    """Let the network take `sample_lengths`, if it can. Without them, it attends as before."""
    config, text = network.config, network.config.get_text_config()
    is_plain = text.model_type in PACKABLE and (config is text or config.model_type in _WITH_IMAGES)
    scales_by_length = str((getattr(text, "rope_parameters", None) or {}).get("rope_type")) in ("dynamic", "longrope")
    sees_ahead = getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True)
    if not is_plain or scales_by_length or sees_ahead or text._attn_implementation != "sdpa":
        return False
    library = transformers_zoo.library()
    library.AttentionInterface.register(_NAME, _attend)
    library.AttentionMaskInterface.register(_NAME, library.AttentionMaskInterface()["sdpa"])
    text._attn_implementation = _NAME
    return True


class Layout:
    """How a padded micro-batch goes through the network. Nothing here asks the device for a value."""

    def __init__(self, lengths: Sequence[int], packed: bool, device: torch.device) -> None:
        self._lengths, self._device = list(lengths), device
        self._packed = packed and min(lengths) < max(lengths)

    def arrange(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return rows
        return torch.cat([row[:length] for row, length in zip(rows, self._lengths, strict=True)])[None]

    def arguments(self) -> dict[str, Any]:
        """Padding comes last, so a causal mask hides it. Given one of four dimensions, the library makes none."""
        lengths = self._lengths if self._packed else [max(self._lengths)]
        positions = devices.send(torch.cat([torch.arange(length) for length in lengths])[None], self._device)
        unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self._device)
        return {"position_ids": positions, "attention_mask": unused, "sample_lengths": lengths}

    def places(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Where these tokens of the padded micro-batch have gone."""
        if not self._packed:
            return rows, columns
        starts = devices.send(torch.tensor([0, *self._lengths[:-1]]).cumsum(0), self._device)
        return torch.zeros_like(rows), starts[rows] + columns


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """One call a sample costs its own length squared, and not the row's."""
    sdpa = transformers_zoo.library().AttentionInterface()["sdpa"]
    if (lengths := options.pop("sample_lengths", None)) is None:
        output, _ = sdpa(module, query, key, value, attention_mask, **options)
        return output, None
    window = options.get("sliding_window")
    samples = zip(*(part.split(lengths, 2) for part in (query, key, value)), strict=True)
    outputs = [sdpa(module, *own, _within(window, own[0]), **options)[0] for own in samples]
    return torch.cat(outputs, 1), None


def _within(window: int | None, query: Tensor) -> Tensor | None:
    if not window or (length := query.shape[2]) <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)[None, None]
