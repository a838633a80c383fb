"""Post-training with LoRA beside TRL, each at its defaults: time an update, and peak memory.

    pip install -r tools/benchmarks/requirements.txt
    python tools/benchmarks/post_training.py DATA [WORKLOAD ...]

DATA holds oasst1-pairs/train.jsonl for dpo, and gsm8k/train.jsonl.gz for grpo. Each update has the same samples in
both. Each run is a process of its own with one thread, on the GPU if there is one. The contenders take turns, and each
round starts with another.
"""

import argparse
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from speed import IMPORT_PATH, TRAIN, Figures, spread
from workloads.post_training_peer import BATCH_SIZE, COMPLETIONS, NEW_TOKENS, PROMPTS, RATE

_MOST_CHARACTERS = 1500  # With longer pairs TRL would pad more, and one update would take it minutes on a CPU.


class Workload(NamedTuple):
    rows: Callable[[Path, int], list[dict[str, Any]]]  # From DATA, for that many updates, in their order.
    words: list[str]  # Lockstep's own settings. TRL's are in workloads/post_training_peer.py.


def pairs(data: Path, updates: int) -> list[dict[str, Any]]:
    lines = (data / "oasst1-pairs" / "train.jsonl").read_text(encoding="utf-8").split("\n")
    rows = [json.loads(line) for line in lines if line]
    random.Random(0).shuffle(rows)

    def length(row: dict[str, Any]) -> int:
        return max(sum(len(turn["content"]) for turn in row["prompt"] + row[role]) for role in ("chosen", "rejected"))

    short = [row for row in rows if length(row) <= _MOST_CHARACTERS][: updates * BATCH_SIZE]
    return [{role: row[role] for role in ("prompt", "chosen", "rejected")} for row in short]


def problems(data: Path, updates: int) -> list[dict[str, Any]]:
    with gzip.open(data / "gsm8k" / "train.jsonl.gz", "rt", encoding="utf-8") as file:
        questions = [json.loads(line)["question"] for line in islice(file, updates * PROMPTS)]
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


_GRPO = ["task=grpo", f"training.batch_size={PROMPTS}", "rewards.hashed._target_=workloads.post_training_peer.hashed"]
_GRPO += [f"generation.num_completions={COMPLETIONS}", f"generation.max_new_tokens={NEW_TOKENS}"]
WORKLOADS = {
    "dpo": Workload(pairs, ["task=dpo", f"training.batch_size={BATCH_SIZE}"]),
    "grpo": Workload(problems, _GRPO),
}


def contenders(name: str, folder: str, model: str) -> dict[str, list[str]]:
    train = [*TRAIN, f"model.name={model}", f"dataset.train={folder}/train.jsonl", "env.save_dir=run", "scheduler=null"]
    train += ["dataset.val_fraction=0", "dataset.test_fraction=0", "training.sampling=sequential"]
    train += [f"optimizer.lr={RATE}", "optimizer.weight_decay=0", "training.max_epochs=1"]
    train += ["callbacks.timer._target_=workloads.post_training_peer.DeviceTimer", *WORKLOADS[name].words]
    return {"Lockstep": train, "TRL": [sys.executable, "-m", "workloads.post_training_peer", name, folder, model]}


def measure(command: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        env = {"OMP_NUM_THREADS": "1", "PYTHONPATH": IMPORT_PATH, "LOCKSTEP_DATA_DIR": folder}
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            sys.exit(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        figures: Figures = json.loads(Path(folder, "figures.json").read_text())
    return figures


def race(name: str, commands: dict[str, list[str]], rounds: int, clock: str = "seconds") -> None:
    runs = {contender: list[Figures]() for contender in commands}
    for turn in range(rounds):
        for contender in sorted(commands, reverse=bool(turn % 2)):
            runs[contender].append(measure(commands[contender]))
    width = max(10, *map(len, [name, *runs]))
    print(f"\n{name:{width}} s an update (range)   ratio (range)       peak MB  ratio")
    peaks = {contender: statistics.median(run["megabytes"] for run in own) for contender, own in runs.items()}
    for contender, own in runs.items():
        times = [run[clock] for run in own]
        ratios = [theirs / ours[clock] for theirs, ours in zip(times, runs["Lockstep"], strict=True)]
        memory = f"{peaks[contender]:7.0f} {peaks[contender] / peaks['Lockstep']:6.2f}"
        print(f"{contender:{width}} {spread(times):21} {spread(ratios):19} {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a whole path")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--updates", type=int, default=2, help="a GPU needs some tens, to outweigh its warming up")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            rows = WORKLOADS[name].rows(options.data, options.updates)
            Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            race(name, contenders(name, folder, options.model), options.rounds)


if __name__ == "__main__":
    main()
