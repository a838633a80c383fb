"""Reading a million annotation rows, beside the list of dicts that a dataset usually keeps.

python tools/benchmarks/annotations.py [ROWS]
"""

import csv
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from framework.utils.imports import heavy_imports

ROWS_AN_IMAGE = 50
WORKER_READS = 0.1  # Of the rows, at random.


def write(folder: Path, count: int) -> None:
    draw, words = random.Random(0), [f"word{number}" for number in range(20_000)]
    images = [f"{number:012}.jpg" for number in range(max(20, count // ROWS_AN_IMAGE))]
    for name in images:
        Image.new("RGB", (8, 8)).save(folder / name)
    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.csv").open("w", newline="") as cells:
        table = csv.DictWriter(cells, ["id", "image", "text", "label"])
        table.writeheader()
        for number in range(count):
            row = {"id": f"{number:08}", "image": draw.choice(images), "text": " ".join(draw.choices(words, k=10))}
            table.writerow(row := row | {"label": f"class {number % 100}"})
            lines.write(json.dumps(row) + "\n")


def builder(file: Path, **needs: dict[str, Any]) -> Any:
    import framework

    return framework.data.Annotations(train=str(file), data_dir=str(file.parent / "cache"), model_needs=needs)


def prepare(file: Path) -> None:
    builder(file, image={"size": 8}, text={}).prepare_data()


def load(file: Path) -> Any:
    data = builder(file, image={"size": 8}, text={})
    splits = [data.load(split) for split in ("train", "val", "test")]
    data.info()
    return splits[0]


def as_dicts(file: Path) -> Any:
    with file.open(newline="") as text:
        return list(csv.DictReader(text) if file.suffix == ".csv" else map(json.loads, text))


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def own_mb() -> float:
    """What this process shares with no other, without the pages of mapped files, which are the system's cache."""
    maps = psutil.Process().memory_maps()
    return sum(part.private_dirty for part in maps if not part.path.endswith(".arrow")) / 2**20


def read_some(rows: Any, report: Any) -> None:
    before = own_mb()
    for index in random.Random(1).sample(range(len(rows)), int(len(rows) * WORKER_READS)):
        dict(rows[index])
    report.put(own_mb() - before)


def measure(step: Callable[[Path], Any], file: Path) -> str:
    """In a process of its own, with the imports done: they are the same for any number of rows."""
    with heavy_imports():  # As `train` does them.
        import pyarrow.compute
        import torch
        import torchvision.transforms.v2  # noqa: F401

        import framework.data.datasets.annotations  # noqa: F401

    torch.set_num_threads(1)
    pyarrow.array([1]).to_numpy()
    before, began = peak_mb(), time.perf_counter()
    rows = step(file)
    line = (
        f"{time.perf_counter() - began:6.1f} s  peak {peak_mb():5.0f} MB, {peak_mb() - before:4.0f} above the imports"
    )
    if rows is not None:
        forking = multiprocessing.get_context("fork")
        report = forking.SimpleQueue()
        workers = [forking.Process(target=read_some, args=(rows, report)) for _ in range(2)]
        for worker in workers:
            worker.start()
        line += f"; each of two loader workers adds {max(report.get() for _ in workers):.0f} MB"
    return line


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    steps = {"rank 0 prepares, once": prepare, "each rank loads": load, "peer: a list of dicts": as_dicts}
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), count)
        for name in ("rows.csv", "rows.jsonl")[: 2 if count > 10_000 else 1]:
            for title, step in steps.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    print(f"{count:,} {name:11}{title:22}{pool.submit(measure, step, Path(folder) / name).result()}")
