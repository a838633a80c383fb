"""Generated stand-ins for data that tests do not download."""

import gzip
import struct

import numpy as np
from PIL import Image


def write_photos(root, classes=("blue", "red"), each=12):
    random = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(each):
            colour = np.asarray(Image.new("RGB", (40, 36), name))
            Image.fromarray(colour // 2 + random.integers(0, 100, colour.shape, np.uint8)).save(
                root / name / f"{number}.png"
            )
    return root


def fashion_files(train=300, test=50):
    """The four files of Fashion-MNIST. An image's class is the row that is lit."""
    files = {}
    for part, count in (("train", train), ("t10k", test)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.random.default_rng(count).integers(0, 40, (count, 28, 28), np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(
            struct.pack(">4I", 2051, count, 28, 28) + images.tobytes()
        )
        files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(struct.pack(">2I", 2049, count) + labels.tobytes())
    return files


def write_fashion(folder):
    folder.mkdir(parents=True)
    for name, content in fashion_files().items():
        (folder / name).write_bytes(content)
    return folder
