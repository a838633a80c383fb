"""Fine-tuning a language model with LoRA beside TRL's SFTTrainer: time an update, peak memory and held-out loss.

    pip install -r tools/benchmarks/requirements.txt
    python tools/benchmarks/language_models.py --e2e E2E --gsm8k GSM8K

Each run is a process of its own with one thread. The contenders take turns, and each round starts with another.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from pathlib import Path

from real_work import race
from speed import TRAIN
from workloads.real import LORA_RANK, WRITING_JOBS
from workloads.trl_peer import MODES

from framework.data.formats.records import open_text


def read_pairs(name: str, source: Path) -> list[dict[str, str]]:
    with open_text(next(source.glob("trainset.csv*" if name == "e2e" else "train.jsonl*"))) as file:
        if name == "e2e":
            return [{"prompt": f"{row['mr']} =", "completion": f" {row['ref']}"} for row in csv.DictReader(file)]
        return [{"prompt": row["question"], "completion": row["answer"]} for row in map(json.loads, file)]


def contenders(name: str, folder: str) -> dict[str, list[str]]:
    job = WRITING_JOBS[name]
    train = [*TRAIN, "dataset=chat", "model=causal_lm", "objective=language_model", f"model.name={job.model}"]
    train += [f"model.lora.r={LORA_RANK}", f"optimizer.lr={job.rate}", "optimizer.weight_decay=0", "env.save_dir=run"]
    train += [f"dataset.{split}={folder}/{split}.jsonl" for split in ("train", "test")]
    train += [f"training.batch_size={job.batch_size}", "training.max_epochs=1", "training.clip_norm=1"]
    train += ["dataset.val_fraction=0", "generation.examples=0", "callbacks.timer._target_=workloads.real.Timer"]
    peers = {f"TRL, {mode}": [sys.executable, "-m", "workloads.trl_peer", name, folder, mode] for mode in MODES}
    return {"Lockstep": train} | peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WRITING_JOBS)}")
    parser.add_argument("--e2e", type=Path, help="the folder with trainset.csv")
    parser.add_argument("--gsm8k", type=Path, help="the folder with train.jsonl")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, help="in place of each workload's own number")
    options = parser.parse_args()
    sources = {name: vars(options).get(name) for name in options.workloads or WRITING_JOBS}
    for name in (name for name, source in sources.items() if not isinstance(source, Path)):
        parser.error(f"{name} is no workload, or the folder of its data is not given")
    for name, source in sources.items():
        job, pairs = WRITING_JOBS[name], read_pairs(name, source)
        random.Random(0).shuffle(pairs)
        # One epoch is all the updates, so every contender sees the same samples.
        splits = {
            "test": pairs[: job.held_out],
            "train": pairs[job.held_out :][: (options.updates or job.updates) * job.batch_size],
        }
        with tempfile.TemporaryDirectory() as folder:
            for split, rows in splits.items():
                Path(folder, f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            race(name, contenders(name, folder), options.rounds, "loss")


if __name__ == "__main__":
    main()
