"""Pairs of pictures whose label needs both pictures and their order."""

import json
import random
from pathlib import Path

from PIL import Image

from tests.support.multimodal import write_csv

COLOURS = ((220, 30, 30), (30, 200, 30), (30, 30, 220))


def scenes(count, folder="pictures"):
    """In a row that `follows`, the second colour is the one after the first, in a circle. Swapped, it is not."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    chance = random.Random(folder)
    for number in range(count):
        first, follows = number % 3, number // 3 % 2 == 0
        names = [f"{folder}/{number}{side}.png" for side in "ab"]
        for name, colour in zip(names, (first, (first + (1 if follows else 2)) % 3), strict=True):
            Image.new("RGB", (20, 16), tuple(own + chance.randint(-30, 30) for own in COLOURS[colour])).save(name)
        yield *names, follows


def write_table(path, count):
    rows = [
        {"image1": one, "image2": two, "label": "follows" if yes else "precedes"} for one, two, yes in scenes(count)
    ]
    write_csv(path, rows)


def write_nlvr2(root, split, count):
    """Write a split as NLVR2 publishes it. Each pair has a sentence that is true, and one that is false."""
    rows = []
    for number, (*names, follows) in enumerate(scenes(count, f"{root}/{split}")):
        place = {"directory": number % 2} if split == "train" else {}
        folder = Path(root, f"images/train/{number % 2}" if place else split)
        folder.mkdir(parents=True, exist_ok=True)
        for side, name in enumerate(names):
            Path(name).rename(folder / f"{split}-{number}-0-img{side}.png")
        for own, word in enumerate(("follows", "precedes")):
            about = {"identifier": f"{split}-{number}-0-{own}", "left_url": "left.jpg", "right_url": "right.jpg"}
            rows.append({"sentence": f"the right one {word}", "label": str(follows != own), **about, **place})
    Path(root, f"{split}.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
