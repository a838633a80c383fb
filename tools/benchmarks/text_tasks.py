"""Tasks of text beside the trainer that people use for them, each at its defaults: time an update, and peak memory.

    python tools/benchmarks/text_tasks.py DATA [WORKLOAD ...]

DATA holds cxc-sts/val.csv for similarity, xquad/xquad.en.json for retrieval, and wnut17/ for tweets and comments. Both
contenders make one pass over the same samples, in batches of one size and each in its own order. Each run is a process
of its own with one thread, on the GPU if there is one.
"""

import argparse
import csv
import json
import random
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from post_training import race
from speed import TRAIN
from workloads import embedding_peer, tagging_peer

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Workload(NamedTuple):
    rows: Callable[[Path], list[dict[str, Any]]]  # From DATA.
    task: str
    model: str
    batch_size: int
    updates: int
    peer: str
    peer_module: str  # It takes the folder of train.jsonl, and the model.


def scored_pairs(data: Path) -> list[dict[str, Any]]:
    with (data / "cxc-sts" / "val.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        {"sentence1": row["sentence1"], "sentence2": row["sentence2"], "score": float(row["score"])} for row in rows
    ]


def questions(data: Path) -> list[dict[str, Any]]:
    articles = json.loads((data / "xquad" / "xquad.en.json").read_bytes())["data"]
    paragraphs = [own for article in articles for own in article["paragraphs"]]
    return [{"anchor": asked["question"], "positive": own["context"]} for own in paragraphs for asked in own["qas"]]


def tagged(name: str, data: Path) -> list[dict[str, Any]]:
    sentences = re.split(r"\n\s*\n", (data / "wnut17" / name).read_text(encoding="utf-8").strip())
    columns = (zip(*(line.split("\t") for line in own.split("\n")), strict=True) for own in sentences)
    return [{"tokens": tokens, "tags": tags} for tokens, tags in columns]


_TAGGING = ("token_classification", "FacebookAI/roberta-base", tagging_peer.BATCH_SIZE, 6, "Trainer")
_EMBEDDING_PEER = ("sentence-transformers", "workloads.embedding_peer")
WORKLOADS = {
    "similarity": Workload(scored_pairs, "embedding", _MINILM, embedding_peer.SCORED_BATCH_SIZE, 12, *_EMBEDDING_PEER),
    "retrieval": Workload(questions, "embedding", _MINILM, embedding_peer.PAIRS_BATCH_SIZE, 4, *_EMBEDDING_PEER),
    "tweets": Workload(partial(tagged, "wnut17train.conll"), *_TAGGING, "workloads.tagging_peer"),
    "comments": Workload(partial(tagged, "emerging.dev.conll"), *_TAGGING, "workloads.tagging_peer"),
}


def contenders(workload: Workload, folder: str, model: str) -> dict[str, list[str]]:
    train = [*TRAIN, f"task={workload.task}", f"model.name={model}", f"dataset.train={folder}/train.jsonl"]
    train += ["dataset.val_fraction=0", "dataset.test_fraction=0", "training.early_stop.patience=null"]
    train += [f"training.batch_size={workload.batch_size}", "training.max_epochs=1", "env.save_dir=run"]
    train += ["callbacks.timer._target_=workloads.post_training_peer.DeviceTimer"]
    return {"Lockstep": train, workload.peer: [sys.executable, "-m", workload.peer_module, folder, model]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", help="on the hub, or a whole path; by default each workload's own")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--updates", type=int, help="a GPU needs some tens, to outweigh its warming up")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, on a machine with other work")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        random.Random(0).shuffle(rows := workload.rows(options.data))
        rows = rows[: (options.updates or workload.updates) * workload.batch_size]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            commands = contenders(workload, folder, options.model or workload.model)
            race(name, commands, options.rounds, "cpu_seconds" if options.cpu_time else "seconds")


if __name__ == "__main__":
    main()
