"""Reading tar shards beside webdataset, and the memory that ten times the shards take.

python tools/benchmarks/shards.py flower_photos
"""

import argparse
import io
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SHARDS, BATCH, SIDE, BUFFER = 16, 32, 64, 1000


def write_shards(photos: Path, folder: Path) -> None:
    """And ten times as many, as links to those."""
    classes = sorted(own.name for own in photos.iterdir() if own.is_dir())
    files = sorted(photos.glob("*/*.jpg"))
    random.Random(0).shuffle(files)
    for times in (1, 10):
        (folder / str(times)).mkdir()
    for shard in range(SHARDS):
        with tarfile.open(path := folder / "1" / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for file in files[shard::SHARDS]:
                for ending, content in (("jpg", file.read_bytes()), ("cls", b"%d" % classes.index(file.parent.name))):
                    member = tarfile.TarInfo(f"{file.stem}.{ending}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        for copy in range(10):
            os.link(path, folder / "10" / f"{copy}-{path.name}")


def builder(folder: str) -> Any:
    import framework

    needs = {"image": {"size": SIDE}, "label": {}}
    return framework.data.Shards(train=folder, data_dir=f"{folder}-cache", model_needs=needs, shuffle_buffer=BUFFER)


def lockstep(folder: str, decodes: bool) -> Iterator[int]:
    from framework.data.loading.batches import SampleReader
    from framework.data.loading.sampler import BatchSampler

    own = builder(folder)
    train = own.load("train")
    reader, sampler = (
        SampleReader(train, "train", 0, own.collate),
        BatchSampler(len(train), BATCH, 0, shuffle=train.shard_order),
    )
    for update in range(1, sampler.updates_per_epoch + 1):
        indices = sampler.samples(update).tolist()
        if decodes:
            yield len(reader.read_batch(indices, 0, indices)["image"])
        else:
            yield len([(train.file("image", n), train.split.table.cell("labels", n)) for n in indices])


def peer(folder: str, decodes: bool) -> Iterator[int]:
    """With the same resizing and normalising."""
    import webdataset

    import framework

    process = framework.data.ImageProcessor(size=SIDE)
    data = webdataset.WebDataset(sorted(map(str, Path(folder).iterdir())), shardshuffle=1000).shuffle(BUFFER)
    if decodes:
        data = data.decode("pil").to_tuple("jpg", "cls").map_tuple(lambda image: process(image)["image"], int)
    for batch in (data if decodes else data.to_tuple("jpg", "cls")).batched(BATCH):
        yield len(batch[0])


def measure(task: str, folder: str) -> None:
    import webdataset  # noqa: F401

    builder(folder).image_processor.shape  # noqa: B018 - Every import comes before the clock and the baseline.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    contender, _, what = task.partition(" ")
    if task == "index":
        (own := builder(folder)).prepare_data()
        samples = len(own.load("train"))
    else:
        samples = sum({"lockstep": lockstep, "webdataset": peer}[contender](folder, what == "images"))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"rate": samples / seconds, "peak": peak / 1024, "added": (peak - before) / 1024}))


def run(task: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, __file__, str(folder), "--measure", task]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of class folders, with JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.photos)
        return
    with tempfile.TemporaryDirectory() as name:
        write_shards(Path(options.photos), folder := Path(name))
        for task in ("index", "lockstep bytes", "webdataset bytes"):
            for times in (1, 10):
                found = run(task, folder / str(times))
                memory = f"peak {found['peak']:.0f} MB, {found['added']:.0f} above the imports"
                print(f"{task}, {times * SHARDS} shards: {found['rate']:,.0f} samples/s, {memory}", flush=True)
        for what in ("bytes", "images"):
            rates = [
                [run(f"{own} {what}", folder / "1")["rate"] for own in ("lockstep", "webdataset")]
                for _ in range(options.rounds)
            ]
            ours, ratios = statistics.median(own for own, _ in rates), [own / theirs for own, theirs in rates]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"{what}: {ours:,.0f} samples/s, {spread} times webdataset's", flush=True)


if __name__ == "__main__":
    main()
