"""The real `train` beside Lightning and a plain loop: time an update, start-up, peak memory and the loss reached.

    pip install -r tools/benchmarks/requirements.txt
    python tools/benchmarks/speed.py [WORKLOAD ...]

Each run is a process of its own with one thread, and Lockstep sets no key for speed.
The contenders take turns, and each round starts with another.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads.speed import WORKLOADS

HERE = Path(__file__).resolve().parent
TRAIN = [sys.executable, "-m", "framework"]  # A clone that is not installed has no `train`.
LIKE_LOSS = {"cpu": 0.02, "cuda": 0.1}  # All see the same batches; on a GPU, with bf16 and other dropout masks.
HAS_LIGHTNING = importlib.util.find_spec("lightning") is not None
IMPORT_PATH = os.pathsep.join(filter(None, [str(HERE), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
Figures = dict[str, float]


def contenders(name: str, updates: int, compiling: bool) -> dict[str, list[str]]:
    """Lockstep's commands come first, and the first of them is what ratios refer to."""
    workload = WORKLOADS[name]
    train = [*TRAIN, f"config={HERE / 'workloads/configs/speed.yaml'}", f"dataset.workload={name}"]
    train += [f"training.batch_size={workload.batch_size}", f"training.max_updates={updates}"]
    train += [f"optimizer.lr={workload.rate}", f"launcher.nproc_per_node={workload.ranks}"]
    train += [f"training.device={workload.device}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun.append(f"--nproc-per-node={workload.ranks}")
    peer = ["-m", "workloads.speed_peers", name]
    peers = {"plain loop": [*(torchrun if workload.ranks > 1 else [sys.executable]), *peer, "plain"]}
    if HAS_LIGHTNING:
        peers["lightning"] = [sys.executable, *peer, "lightning"]
        peers["lightning, tuned"] = [sys.executable, *peer, "lightning-tuned"]
    if workload.device == "cpu":
        return {"lockstep": train, **peers}
    uncompiled = {"lockstep": train, "lockstep, eager": [*train, "training.cuda_graph=false"]} | peers
    if not compiling:
        return uncompiled
    modes = ("default", "reduce-overhead") if HAS_LIGHTNING else ()
    compiled = {f"lightning, {mode}": [*peers["lightning, tuned"], mode] for mode in modes}
    return uncompiled | {"lockstep, compiled": [*train, "training.compile=true"]} | compiled


def measure(command: list[str], warm_up: int, updates: int, for_memory: bool = False) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": IMPORT_PATH}
        env |= {"SPEED_UPDATES": json.dumps([warm_up, updates]), "SPEED_FIGURES": f"{folder}/figures.json"}
        if (
            for_memory
        ):  # A freed tensor then leaves the resident set. That is slow, but the peak no longer varies by half.
            env["MALLOC_MMAP_THRESHOLD_"] = "131072"
        began = time.time()
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=1800)
        if done.returncode or "without CUDA graphs" in done.stderr:
            sys.exit(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        figures: Figures = json.loads(Path(env["SPEED_FIGURES"]).read_text())
    return figures | {"start_up": figures["first_update_at"] - began}


def compare(name: str, rounds: int, scale: float, long: bool, compiling: bool, clock: str) -> bool:
    """Print the workload's table. Return whether all reached a like loss."""
    workload = WORKLOADS[name]
    updates = workload.warm_up + max(1, round(workload.timed * scale))
    commands = contenders(name, updates, compiling)
    names = list(commands)
    runs: dict[str, list[Figures]] = {contender: [] for contender in names}
    for turn in range(rounds):
        for contender in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[contender].append(measure(commands[contender], workload.warm_up, updates))
    medians = {
        contender: {figure: statistics.median(run[figure] for run in own) for figure in own[0]}
        for contender, own in runs.items()
    }
    ours = medians[names[0]]
    print(f"\n{name:24} ms an update (range)     ratio (range)   start-up s    loss")
    for contender, median in medians.items():
        times = [run[clock] for run in runs[contender]]
        ratios = [theirs / own[clock] for theirs, own in zip(times, runs[names[0]], strict=True)]
        print(f"{contender:24} {spread(times):24} {spread(ratios):19}{median['start_up']:7.1f} {median['loss']:12.3f}")
    print_memory(name, names[0], updates, long)
    gap = max(abs(median["loss"] - ours["loss"]) for median in medians.values())
    is_like = gap <= LIKE_LOSS[workload.device]
    print("The losses are alike." if is_like else f"THE LOSSES DIFFER, by up to {gap:.3f}.", flush=True)
    return is_like


def print_memory(name: str, first: str, updates: int, long: bool) -> None:
    def peak(contender: str, length: int) -> float:
        command = contenders(name, length, compiling=True)[contender]
        return measure(command, WORKLOADS[name].warm_up, length, for_memory=True)["megabytes"]

    ours, plain = peak(first, updates), peak("plain loop", updates)
    longer = f"; ten times as long, {peak(first, 10 * updates):.1f} MB" if long else ""
    print(f"Peak memory: {ours:.1f} MB, {ours / plain:.2f} x the plain loop's {plain:.1f} MB{longer}.")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of timed updates")
    parser.add_argument("--long", action="store_true", help="also run Lockstep ten times as long, for its memory")
    parser.add_argument("--no-compile", action="store_true", help="on a GPU, leave out what takes minutes to compile")
    parser.add_argument("--cpu-time", action="store_true", help="count rank 0's CPU time, on a machine with other work")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    here = [name for name, workload in WORKLOADS.items() if workload.device == "cpu" or torch.cuda.is_available()]
    began = time.perf_counter()
    subprocess.run([*TRAIN, "--help"], env=os.environ | {"PYTHONPATH": IMPORT_PATH}, check=True, capture_output=True)
    print(f"train --help: {time.perf_counter() - began:.2f} s")
    if not HAS_LIGHTNING:
        print("Lightning is not installed, and is left out.")
    settings = (
        options.rounds,
        options.scale,
        options.long,
        not options.no_compile,
        "cpu_ms" if options.cpu_time else "ms",
    )
    verdicts = [compare(name, *settings) for name in options.workloads or here]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
