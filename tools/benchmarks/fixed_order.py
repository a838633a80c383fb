"""What `training.deterministic=true` costs two ranks: an update's time, against the same run with sums in any order.

    python tools/benchmarks/fixed_order.py --banking77 BANKING77 [WORKLOAD ...]

Both have eight micro-batches an update, and one thread a rank.
The two take turns in one pair of processes, and each round starts with another.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import HERE, IMPORT_PATH

RANKS, MICRO_BATCHES = 2, 8
SPEED = [str(HERE / "workloads/configs/speed.yaml"), "callbacks=null"]
# The config and its overrides, the batch size, and the number of updates.
WORKLOADS = {
    "convnet": ([*SPEED, "dataset.workload=convnet"], 128, 30),
    "wide": ([*SPEED, "dataset.workload=wide"], 64, 8),
    "minilm": (["banking77", "dataset.val_fraction=0", "dataset.test=null"], 64, 8),
}


def contenders(batch_size: int) -> dict[str, list[str]]:
    """The first is what ratios refer to."""
    cut = f"training.micro_batch_size={batch_size // MICRO_BATCHES}"
    return {
        "any order": [cut],
        "fixed order": [cut, "training.deterministic=true"],
    }


def run_rank(listing: Path) -> None:
    import framework

    for config, *overrides in json.loads(listing.read_text()):
        framework.train(config, overrides)


def run_on_ranks(jobs: list[list[str]], folder: Path) -> None:
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "PYTHONPATH": IMPORT_PATH}
    command = [sys.executable, __file__, f"--jobs={folder / 'jobs.json'}"]
    with (folder / "output").open("w") as output:
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(RANKS)]
        ranks = [subprocess.Popen(command, env=env | own, stdout=output, stderr=output) for own in places]
        codes = [rank.wait() for rank in ranks]
    if any(codes):
        sys.exit((folder / "output").read_text()[-3000:])


def measure(name: str, more: list[str], rounds: int, scale: float) -> dict[str, list[list[float]]]:
    """For each contender and round: the median time of an update, and the mean CPU time of a rank, in ms."""
    words, batch_size, updates = WORKLOADS[name]
    words = [*words, *more, f"training.batch_size={batch_size}", f"training.max_updates={max(4, int(scale * updates))}"]
    words += ["training.device=cpu", f"env.user_dir={HERE / 'workloads'}", "loggers=null"]
    words += ["callbacks.clock={_target_:workloads.parts.UpdateTimes}"]
    named = list(contenders(batch_size).items())
    with tempfile.TemporaryDirectory() as folder:
        turns = [(turn, *named[(turn + place) % len(named)]) for turn in range(rounds) for place in range(len(named))]
        run_on_ranks([[*words, *own, f"env.save_dir={folder}/{key}-{turn}"] for turn, key, own in turns], Path(folder))
        return {
            key: [json.loads(Path(folder, f"{key}-{turn}", "times").read_text()) for turn in range(rounds)]
            for key, _ in named
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default, all of {', '.join(WORKLOADS)}")
    parser.add_argument("--banking77", type=Path, help="the folder of train.csv, for minilm")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1, help="of the number of updates")
    parser.add_argument("--jobs", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.jobs:
        return run_rank(options.jobs)
    names = options.workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}.")
    if "minilm" in names and not options.banking77:
        parser.error("minilm needs --banking77.")
    print("| Workload | Contender | An update, ms | Ratio | Ratio in each round | Ratio of CPU time |")
    for name in names:
        more = [f"dataset.root={options.banking77.resolve()}"] if name == "minilm" else []
        times = measure(name, more, options.rounds, options.scale)
        for contender, own in times.items():
            pairs = list(zip(own, times["any order"], strict=True))
            wall, cpu = ([ours[kind] / theirs[kind] for ours, theirs in pairs] for kind in (0, 1))
            each = ", ".join(f"{ratio:.2f}" for ratio in wall)
            figures = f"{statistics.median(ms for ms, _ in own):.0f} | {statistics.median(wall):.2f} | {each}"
            print(f"| {name} | {contender} | {figures} | {statistics.median(cpu):.2f} |", flush=True)
    return None


if __name__ == "__main__":
    main()
