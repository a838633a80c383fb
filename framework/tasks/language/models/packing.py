"""Attention for samples that lie end to end in one row, each attending to itself alone."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from framework.models.pretrained import transformers_zoo

# Tokens meet only in attention, through the library's interface, and positions come from `position_ids`.
PACKABLE = (
    *("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma", "gemma3_text", "olmo2", "phi", "smollm3", "granite", "cohere"),
)
_WITH_IMAGES = ("idefics3", "smolvlm", "llava")  # They only put an image's vectors in the place of its tokens.
_NAME = "lockstep_packed"
_CHECKED_SAMPLES = 4
_TOLERANCE = 0.02  # Half precision's rounding is a tenth of this, and a wrong mask many times it.


def prepare_packing(network: Any) -> bool:
    """Let the network take `sample_lengths` or `sample_ends`, if it can. Without them, it attends as before."""
    config, text = network.config, network.config.get_text_config()
    is_plain = text.model_type in PACKABLE and (config is text or config.model_type in _WITH_IMAGES)
    scales_by_length = str((getattr(text, "rope_parameters", None) or {}).get("rope_type")) in ("dynamic", "longrope")
    sees_ahead = getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True)
    if not is_plain or scales_by_length or sees_ahead or text._attn_implementation != "sdpa":  # noqa: SLF001 - transformers reads it there.
        return False
    library = transformers_zoo.library()
    library.AttentionInterface.register(_NAME, functools.partial(_attend, library.AttentionInterface()["sdpa"]))
    library.AttentionMaskInterface.register(_NAME, library.AttentionMaskInterface()["sdpa"])
    text._attn_implementation = _NAME  # noqa: SLF001 - transformers reads it there.
    return True


def kernel_problem(config: Any, lengths: Sequence[int], dtype: torch.dtype, device: torch.device) -> str | None:
    """Why one call of the GPU's kernel cannot attend for all samples. None if it gives plain attention's result."""
    if dtype not in (torch.bfloat16, torch.float16):
        return "the kernel for packed samples computes only in bf16 and fp16"
    if any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop", "attn_logit_softcapping")):
        return "the kernel for packed samples has no attention dropout or softcapping"
    try:
        windows = {None, getattr(config, "sliding_window", None)}
        gap = max(_kernel_gap(config, lengths[:_CHECKED_SAMPLES], window, dtype, device) for window in windows)
    except (ImportError, RuntimeError, TypeError) as error:  # Torch has this call since 2.11, for newer GPUs.
        return f"the kernel for packed samples fails here ({str(error).strip().splitlines()[0]:.120})"
    return None if gap < _TOLERANCE else f"the kernel for packed samples differs from plain attention by {gap:.2g}"


def _kernel_gap(
    config: Any, lengths: Sequence[int], window: int | None, dtype: torch.dtype, device: torch.device
) -> float:
    """Measure the kernel's error in outputs and gradients. The last sample is empty, as a row's filler may be."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    generator = torch.Generator().manual_seed(0)  # Its own, so that the pass draws what it would have drawn.
    *parts, weights = torch.randn(4, 1, 2, sum(lengths), size, generator=generator).to(device, dtype)
    ends = torch.tensor([0, *accumulate(lengths), sum(lengths)], dtype=torch.int32, device=device)

    def in_one_call(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _in_one_call(query, key, value, ends, max(lengths), window, None)

    def plain(*own: Tensor) -> Tensor:
        samples = zip(*(part.float().split(list(lengths), 2) for part in own), strict=True)
        attend = nn.functional.scaled_dot_product_attention
        return torch.cat([attend(q, k, v, _causal(q, window)) for q, k, v in samples], 2).transpose(1, 2)

    def results(attend: Any) -> Tensor:
        inputs = [part.detach().requires_grad_() for part in parts]
        output = attend(*inputs)
        gradients = torch.autograd.grad(output, inputs, weights.transpose(1, 2).to(output.dtype))
        return torch.cat([item.detach().flatten().float() for item in (output, *gradients)])

    # Strictly, since torch otherwise takes kernels that add in no fixed order, and warns of them.
    mode = torch.get_deterministic_debug_mode()
    try:
        torch.set_deterministic_debug_mode("error" if mode else "default")
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            found, expected = results(in_one_call), results(plain)
    finally:
        torch.set_deterministic_debug_mode(mode)
    return float(((found - expected).norm() / expected.norm()).nan_to_num(1))


def _attend(
    sdpa: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    sample_lengths: list[int] | None = None,
    sample_ends: Tensor | None = None,
    longest_sample: int | None = None,
    shared_tokens: tuple[Tensor, Tensor, list[int]] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Given `longest_sample` alone, each row is one sample, which its padding follows."""
    window, query_lengths = options.get("sliding_window"), sample_lengths
    if shared_tokens is not None:  # The row has a prefix once, and each sample that begins with it attends to it.
        source_of, computed, query_lengths = shared_tokens
        key, value = (part.index_select(2, source_of) for part in (key, value))
        if sample_lengths is None:  # The kernel for all samples takes as many queries as keys.
            layout = None, sample_ends, longest_sample
            output, _ = _attend(sdpa, module, query.index_select(2, source_of), key, value, None, *layout, **options)
            return output.index_select(1, computed), None
    if sample_lengths and query_lengths:  # One call a sample costs its own length squared, and not the row's.
        samples = zip(
            query.split(query_lengths, 2), *(own.split(sample_lengths, 2) for own in (key, value)), strict=True
        )
        outputs = [sdpa(module, q, k, v, _of_last(q, k, window), **options)[0] for q, k, v in samples if q.shape[2]]
        return torch.cat(outputs, 1), None
    if sample_ends is not None and query.is_cuda:
        return _in_one_call(query, key, value, sample_ends, longest_sample, window, options.get("scaling")), None
    if sample_ends is not None:
        owners = (torch.arange(query.shape[2], device=query.device)[:, None] >= sample_ends).sum(1)
        attention_mask = _causal(query, window) & (owners[:, None] == owners)
    elif longest_sample is not None:
        attention_mask = _within(query, window)
    return sdpa(module, query, key, value, attention_mask, **options)[0], None


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, ends: Tensor, longest: Any, window: int | None, scale: float | None
) -> Tensor:
    """`ends` is on the device, so neither Python nor a graph depends on the samples' lengths."""
    from torch.nn.attention.varlen import varlen_attn

    shared = query.shape[1] // key.shape[1]
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    if shared > 1:
        key, value = (part[:, :, None].expand(-1, -1, shared, -1).flatten(1, 2) for part in (key, value))
    seen = (window - 1 if window else -1, 0)
    output: Any = varlen_attn(query, key, value, ends, ends, longest, longest, scale=scale, window_size=seen)
    return output[None]


def _within(query: Tensor, window: int | None) -> Tensor | None:
    """Return the window's mask, or None if the causal mask, which costs nothing, is the same."""
    return _causal(query, window) if window and query.shape[2] > window else None


def _of_last(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    """Return the mask for queries that belong to the last of the keys."""
    return _within(key, window) if query.shape[2] == key.shape[2] else _causal(key, window)[:, :, -query.shape[2] :]


def _causal(query: Tensor, window: int | None) -> Tensor:
    length = query.shape[2]
    mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    return (mask.triu(1 - window) if window else mask)[None, None]
