"""Fine-tuning beside transformers' Trainer and Lightning with timm: time an update, peak memory and accuracy.

    pip install -r tools/benchmarks/requirements.txt
    python tools/benchmarks/real_work.py --banking77 BANKING77 --flowers flower_photos [WORKLOAD ...]

Each run is a process of its own with one thread. The contenders take turns, and each round starts with another.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from speed import IMPORT_PATH, TRAIN, Figures, spread
from workloads.real import IMAGE_SIZE, JOBS, MAX_LENGTH, Job


def write_texts(source: Path, folder: Path, job: Job, updates: int) -> None:
    """One epoch is all the updates, so every contender sees the same samples."""
    for name, count in (("train.csv", updates * job.batch_size), ("test.csv", job.held_out)):
        with (source / name).open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        random.Random(0).shuffle(rows)
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows[:count]])


def write_images(source: Path, folder: Path, job: Job, updates: int) -> None:
    files = sorted(source.glob("*/*.jpg"))
    random.Random(0).shuffle(files)
    grain = Image.merge("RGB", [Image.effect_noise(job.enlarged, 40)] * 3) if job.enlarged else None
    for number, file in enumerate(files[: job.held_out + updates * job.batch_size]):
        target = folder / ("test" if number < job.held_out else "train") / file.parent.name / file.name
        target.parent.mkdir(parents=True, exist_ok=True)
        if grain:  # Without a sensor's noise, the file would be far smaller than a phone's.
            enlarged = Image.open(file).resize(grain.size, Image.Resampling.BILINEAR)
            Image.blend(enlarged, grain, 0.1).save(target, quality=92)
        else:
            target.symlink_to(file.resolve())


def contenders(name: str, folder: Path) -> dict[str, list[str]]:
    """The first is what ratios refer to."""
    job, peer = JOBS[name], [sys.executable, "-m", "workloads.real_peers", name, str(folder)]
    train = [*TRAIN, "optimizer=adamw", f"optimizer.lr={job.rate}", "optimizer.weight_decay=0", "env.save_dir=run"]
    train += [f"training.batch_size={job.batch_size}", "training.max_epochs=1", "dataset.val_fraction=0"]
    train += ["callbacks.timer._target_=workloads.real.Timer"]
    if job.is_text:
        train += ["dataset=annotations", f"dataset.train={folder}/train.csv", f"dataset.test={folder}/test.csv"]
        train += ["dataset.columns.label=category", f"dataset.text_processor.max_length={MAX_LENGTH}"]
        train += ["model=text_only", f"model.text_encoder.name={job.model}", "training.clip_norm=1"]
        return {"Lockstep": train} | {f"Trainer, {mode}": [*peer, mode] for mode in ("default", "best")}
    train += ["dataset=image_folder", f"dataset.root={folder}", f"dataset.image_processor.size={IMAGE_SIZE}"]
    train += ["model=image_only", f"model.image_encoder.name={job.model}"]
    # The flowers are too small to be decoded any smaller.
    draft = {"Lockstep, draft": [*train, "dataset.image_processor.draft=true"]} if job.enlarged else {}
    return {"Lockstep": train} | draft | {f"Lightning, {mode}": [*peer, mode] for mode in ("default", "best")}


def measure(command: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        env = {"OMP_NUM_THREADS": "1", "PYTHONPATH": IMPORT_PATH, "LOCKSTEP_DATA_DIR": folder}
        env |= (
            {"THP_MEM_ALLOC_ENABLE": "1"} if command[-1] in ("best", "padding-free", "grouped") else {}
        )  # As `train` sets it.
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            sys.exit(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        figures: Figures = json.loads(Path(folder, "figures.json").read_text())
        if (result := Path(folder, "run/result.json")).exists():
            figures |= json.loads(result.read_text())["test"]
    return figures


def compare(name: str, source: Path, rounds: int, updates: int | None) -> None:
    job = JOBS[name]
    with tempfile.TemporaryDirectory() as folder:
        (write_texts if job.is_text else write_images)(source, Path(folder), job, updates or job.updates)
        race(name, contenders(name, Path(folder)), rounds, "accuracy")


def race(name: str, commands: dict[str, list[str]], rounds: int, score: str) -> None:
    names, runs = list(commands), {contender: list[Figures]() for contender in commands}
    for turn in range(rounds):
        for contender in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[contender].append(measure(commands[contender]))
    print(f"\n{name:22} s an update (range)   ratio (range)       peak MB {score:>9}")
    for contender, own in runs.items():
        times = [run["seconds"] for run in own]
        ratios = [theirs / ours["seconds"] for theirs, ours in zip(times, runs[names[0]], strict=True)]
        peak, scored = (statistics.median(run[figure] for run in own) for figure in ("megabytes", score))
        print(f"{contender:22} {spread(times):21} {spread(ratios):19} {peak:7.0f} {scored:9.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--banking77", type=Path, help="the folder with train.csv and test.csv")
    parser.add_argument("--flowers", type=Path, help="the folder with a subfolder for each kind of flower")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, help="in place of each workload's own number")
    options = parser.parse_args()
    sources = {name: options.banking77 if job.is_text else options.flowers for name, job in JOBS.items()}
    for name in options.workloads or JOBS:
        if not sources.get(name):
            parser.error(f"{name} is no workload, or the folder of its data is not given")
    for name in options.workloads or JOBS:
        compare(name, sources[name], options.rounds, options.updates)


if __name__ == "__main__":
    main()
