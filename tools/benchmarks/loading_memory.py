"""A rank's peak memory until training starts, with a pretrained Llama that is read whole or straight into shards."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import writers

WORKLOADS = Path(__file__).parent / "workloads"
FSDP = ["backend=fsdp", "backend.shard_modules=[LlamaDecoderLayer]"]
SHARDED = [*FSDP, "training.meta_init=true"]
CASES = [("Into shards", ranks, SHARDED) for ranks in (2, 1, 4)]
CASES += [("Into shards, 2 x 2 with tensor parallelism", 4, [*SHARDED, "backend.tensor_parallel=2"])]
CASES += [("Whole, then sharded", ranks, FSDP) for ranks in (2, 4)]


def save_llama(folder: Path, width: int, layers: int) -> float:
    """In bf16, as checkpoints come. Return its size in fp32, in MB."""
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    tokenizer = writers.tokenizer()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100MB")
    tokenizer.save_pretrained(folder)
    return 4 * model.num_parameters() / 2**20


def peak(folder: Path, model: str, ranks: int, words: list[str]) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as run:
        own = [*writers.on(folder / model, folder / "chats.jsonl"), f"env.user_dir={WORKLOADS}", f"env.save_dir={run}"]
        own += ["callbacks.peak={_target_:workloads.parts.PeakAtStart}", "training.max_updates=1"]
        command = [sys.executable, "-m", "framework", *own, *words, f"launcher.nproc_per_node={ranks}"]
        ended = subprocess.run(command, capture_output=True, text=True)
        peaks = [float(path.read_text()) for path in Path(run).glob("peak-*")]
        assert len(peaks) == ranks, ended.stderr
        return max(peaks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--cases", type=int, default=len(CASES), help="only the first so many")
    options = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # So that a freed tensor leaves the resident set.
    with tempfile.TemporaryDirectory() as name:
        writers.write_chats((folder := Path(name)) / "chats.jsonl", writers.conversations(8))
        save_llama(folder / "tiny", 16, 1)
        size, imports = save_llama(folder / "llama", options.width, options.layers), peak(folder, "tiny", 2, SHARDED)
        print(f"The model has {size:,.0f} MB. Above the {imports:,.0f} MB of a tiny model's rank:")
        for case, ranks, words in CASES[: options.cases]:
            used = peak(folder, "llama", ranks, words) - imports
            print(f"| {case} | {ranks} | {used:,.0f} | {used / size:.2f} |", flush=True)
