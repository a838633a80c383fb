"""Lockstep's writing beside transformers' `generate`, for a Llama with random weights.

    python tools/benchmarks/generation.py [CASE ...]

A GPU writes 128 tokens for each of 64 prompts of up to 64 tokens, with the shapes of Llama 3.2 1B, as a run in bf16
does. A CPU writes 32 tokens for 8 prompts, with those of SmolLM2-135M, in fp32.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import framework
from framework.config.schema import Generation
from framework.models.lora.adapters import add_lora

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ROWS, WIDTH, NEW = (64, 64, 128) if ON_GPU else (8, 64, 32)
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
SIZES += ("num_attention_heads", "num_key_value_heads")
SHAPE = dict(zip(SIZES, (128256, 2048, 8192, 16, 32, 8) if ON_GPU else (49152, 576, 1536, 30, 9, 3), strict=True))
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
# The weights' type, whether there are adapters, and the keys of `generation`.
CASES: dict[str, tuple[Any, bool, dict[str, Any]]] = {
    "greedy": ("float32", False, {}),
    "sampled": ("float32", False, SAMPLED),
    "bf16-weights": ("bfloat16", False, {}),
    "lora": ("bfloat16" if ON_GPU else "float32", True, {}),
}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """In milliseconds. The work must end with its tokens on the host."""
    clock = time.perf_counter if ON_GPU else time.process_time
    began = clock()
    result = work()
    return 1e3 * (clock() - began), result


def race(name: str) -> None:
    dtype, adapts, options = CASES[name]
    torch.manual_seed(0)
    with DEVICE:
        config = {"model_type": "llama", "tie_word_embeddings": True, **SHAPE}
        model = framework.models.CausalLM(config=config, dtype=dtype, pad_id=0, eos_id=1)
    if adapts:
        add_lora(model, {"r": 16, "target_modules": "all-linear"})
    model.to(DEVICE).eval()
    lengths = [WIDTH - row % 16 for row in range(ROWS)]
    ids = torch.randint(3, 40000, (ROWS, WIDTH), device=DEVICE)
    mask = (torch.arange(WIDTH) >= WIDTH - torch.tensor(lengths)[:, None]).long().to(DEVICE)
    options = {"do_sample": False, "max_new_tokens": NEW, "min_new_tokens": NEW} | options
    settings = dict.fromkeys(Generation.model_fields) | {"num_beams": 1, "seed": 0, "synced": False} | options
    batch = {"text_lengths": lengths, "noise_key": range(ROWS), "stop_ids": [1], "generation": settings}
    batch["input_ids"] = torch.stack([row.roll(length) for row, length in zip(ids, lengths, strict=True)])

    def ours() -> Any:
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            return model(batch)["tokens"]

    def theirs() -> Any:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return model.network.generate(ids, attention_mask=mask, **options)[:, WIDTH:].tolist()

    (first, written), later = timed(ours), min(timed(ours)[0] for _ in range(2))
    model.train().eval()  # Frees the graphs.
    again = timed(ours)[0]
    if ON_GPU:  # `generate` at its best: with no casts.
        model.bfloat16()
    peer, expected = min(timed(theirs) for _ in range(2))
    same = sum(own[:4] == other[:4] for own, other in zip(written, expected, strict=True))
    agreement = "" if options["do_sample"] else f"; {same} of {ROWS} texts start with the same four tokens"
    print(
        f"{name}: {later:.0f} ms a batch ({first:.0f} the first, {again:.0f} an evaluation's first); "
        f"generate {peer:.0f} ms; {peer / later:.2f} times as fast{agreement}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    chosen = parser.parse_args().cases
    if unknown := set(chosen) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    for case in chosen or CASES:
        race(case)
