"""Generated tables, sounds and shards."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from tests.support.multimodal import write_csv

REGRESSION = ["dataset=table", "model=tabular", "objective=regression", "model.table_encoder.size=32", "loggers=null"]
TONES = {"low": 300, "high": 1500}


def houses(count=200):
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        area, town = round(float(random.uniform(30, 200)), 1), ("Ash", "Birch", "Cedar")[number % 3]
        rooms = int(random.integers(1, 6))
        price = round(1000 * area + 90_000 * (number % 3) + 20_000 * rooms)
        sold = f"2020-{1 + number % 12:02}-{1 + number % 28:02}"
        rows.append({"id": number, "area": area, "rooms": "" if number % 25 == 7 else rooms, "town": town})
        rows[-1] |= {"sold": sold, "tax": (number % 7) / 100, "price": price}
    return rows


def write_fuel(root):
    """Made-up cars, with the columns of the real table."""
    Path(root).mkdir()
    rows = [
        {"id": n, "make": "ABC"[n % 3], "displ": 1 + n % 7 / 2, "hwy": 40 - n % 7 * 3 + n % 3 * 9} for n in range(600)
    ]
    write_csv(plain := Path(root, "vehicles.csv"), [row | {"cty": row["hwy"] - 5} for row in rows])
    plain.with_suffix(".csv.gz").write_bytes(gzip.compress(plain.read_bytes()))


def tone(pitch, seconds=0.3, rate=16_000):
    times = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * times) * np.hanning(len(times))).astype(np.float32)


def write_sounds(root, each=20, name="{label}/{index}.wav"):
    for label, pitch in TONES.items():
        for index in range(each):
            (path := Path(root, name.format(label=label, index=index))).parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, tone(pitch + 5 * index, 0.2 + index / 200), 16_000)


def picture(number, side=12):
    pixels = np.random.default_rng(number).integers(0, 90, (side, side, 3), np.uint8)
    pixels[..., number % 3] += 150
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def members(numbers):
    for number in numbers:
        yield f"{number:04}.png", picture(number)
        yield f"{number:04}.cls", b"%d" % (number % 3)
        yield f"{number:04}.json", json.dumps({"caption": f"picture {number}"}).encode()


def write_shards(folder, shards=6, each=10):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        write_tar(Path(folder, f"train-{shard:03}.tar"), members(range(shard * each, (shard + 1) * each)))
    write_tar(Path(folder, "val-000.tar"), members(range(9000, 9006)))
