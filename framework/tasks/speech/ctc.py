"""wav2vec 2.0 and its kin. Each recording runs alone, since many of them normalise over time, padding and all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.models.pretrained.sources import note_source, source_of
from framework.utils.seeding import key, seed_all

Layers = Sequence[Sequence[int]]  # The kernel and the stride of each layer that shortens a sound.
_FILTER_BANK = [[400, 160], [2, 2]]  # Wav2Vec2-BERT reads windows of 25 ms, stacked in pairs.


def is_supported(config: Any) -> bool:
    return hasattr(config, "conv_stride") or config.model_type == "wav2vec2-bert"


def layers_of(config: Any) -> list[list[int]]:
    adapter = [[1, config.adapter_stride]] * config.num_adapter_layers if getattr(config, "add_adapter", False) else []
    return _first_layers(config) + adapter


def _first_layers(config: Any) -> list[list[int]]:
    if not hasattr(config, "conv_stride"):
        return _FILTER_BANK
    return list(map(list, zip(config.conv_kernel, config.conv_stride, strict=True)))


def frames_of(samples: int, layers: Layers) -> int:
    for kernel, stride in layers:
        samples = max(0, (samples - kernel) // stride + 1)
    return samples


def fewest_samples(layers: Layers, frames: int = 1) -> int:
    for kernel, stride in reversed(layers):
        frames = (frames - 1) * stride + kernel
    return frames


def windows_of(samples: int, size: int, layers: Layers) -> list[tuple[slice, list[int | None]]]:
    """Cut a sound as transformers' pipeline does with `chunk_length_s`: a sixth on each side is only context.

    Return each window's samples, and the first and last of its frames that are kept.
    """
    if samples <= size:
        return [(slice(samples), [0, None])]
    hop = math.prod(stride for _, stride in layers)
    size, context = round(size / hop) * hop, round(size / 6 / hop)
    starts = range(0, max(1, samples - 2 * context * hop), size - 2 * context * hop)
    return [
        (slice(start, start + size), [context if start else 0, None if start == starts[-1] else size // hop - context])
        for start in starts
    ]


def prepare(network: Any, vocab_size: int | None, is_new: bool) -> None:
    """Freeze the convolutions, as the models' authors do, and give the head a row for each new character."""
    if hasattr(network, "freeze_feature_encoder"):
        network.freeze_feature_encoder()
    mask = getattr(network.base_model, "masked_spec_embed", None)
    if mask is not None and not source_of(mask):
        nn.init.uniform_(mask)  # Some checkpoints lack it, and the library may then leave its memory as it was.
    old = network.lm_head
    if not vocab_size or (vocab_size <= old.out_features and not is_new):
        return
    network.lm_head, network.config.vocab_size = nn.Linear(old.in_features, vocab_size), vocab_size
    note_source(network.lm_head.parameters(), None)
    if is_new:
        network.config.update({"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None})
        return
    with torch.no_grad():  # A new character starts with the mean of the scores, so it changes no transcript.
        for new, known in zip(network.lm_head.parameters(), old.parameters(), strict=True):
            new[: len(known)], new[len(known) :] = known, known.mean(0)


def summed_loss(network: Any, batch: Batch, rows: Sequence[int]) -> Tensor:
    config, outputs = network.config, []
    masks = getattr(config, "apply_spec_augment", True)  # data2vec has no such setting, and heeds it.
    shortest = fewest_samples(_first_layers(config), config.mask_time_length)
    try:
        for row in rows:
            if network.training:  # Dropout and SpecAugment then draw alike in any batch.
                seed_all(key(batch["seed"][row], "speech"), batch["targets"].device)
            config.apply_spec_augment = masks and batch["samples"][row] >= shortest  # A mask must fit into the sound.
            outputs.append(network(**batch["sound"][row][0]).logits[0].float().log_softmax(1))
    finally:
        config.apply_spec_augment = masks
    # On a GPU, this loss has no deterministic gradient. It costs little beside the network.
    scores, targets = nn.utils.rnn.pad_sequence(outputs).cpu(), batch["targets"].cpu()[list(rows)].clamp(min=0)
    frames, lengths = torch.tensor(list(map(len, outputs))), torch.tensor(batch["target_lengths"])[list(rows)]
    loss = nn.functional.ctc_loss(scores, targets, frames, lengths, blank=config.pad_token_id, reduction="sum")
    return loss.to(batch["targets"].device)


def transcribe(network: Any, batch: Batch) -> list[list[Tensor]]:
    """Return each frame's likeliest token."""

    def tokens_of(window: Mapping[str, Tensor], kept: Sequence[int | None]) -> Tensor:
        tokens: Tensor = network(**window).logits[0, slice(*kept)].argmax(1)
        return tokens

    pairs = zip(batch["sound"], batch["kept_frames"], strict=True)
    return [[torch.cat(list(map(tokens_of, windows, kept)))] for windows, kept in pairs]
