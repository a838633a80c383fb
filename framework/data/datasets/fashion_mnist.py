"""Fashion-MNIST, by Zalando Research (MIT licence)."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt

from framework.data.builder import DatasetBuilder, Fraction
from framework.data.datasets.small_images import grey_processor, small_images
from framework.data.folds import Fold, FoldCount, FoldNumber, check_fold_arguments
from framework.data.in_memory import InMemory
from framework.data.remote.downloads import download
from framework.errors import DataError

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


class FashionMNIST(DatasetBuilder):
    """Reads Fashion-MNIST. The end of the official training split is held out for validation.

    Args:
        data_dir: The folder for downloads and prepared data. Lockstep fills it in from `env.data_dir`.
        root: A folder that holds the four files. With it, nothing is downloaded.
        url: Where the files are downloaded from.
        checksums: The checksum of each file by its name, for a copy that differs from the official one.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        shift: The most pixels by which a training image is moved at random.
        flip: Whether half of the training images are mirrored.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
    """

    check_arguments = staticmethod(check_fold_arguments)

    def __init__(
        self,
        data_dir: str,
        root: str | None = None,
        url: str = URL,
        checksums: dict[str, str] | None = None,
        val_fraction: Fraction = 0.05,
        shift: NonNegativeInt = 0,
        flip: bool = False,
        folds: FoldCount = None,
        fold: FoldNumber = None,
    ) -> None:
        self._fold = Fold.of(folds, fold)
        self._folder = Path(root).expanduser() if root else Path(data_dir) / "fashion_mnist"
        self._url = None if root else url.rstrip("/")
        self._checksums = CHECKSUMS | (checksums or {})
        self._val_fraction, self._shift, self._flip = val_fraction, shift, flip

    def prepare_data(self) -> None:
        for name in CHECKSUMS if self._url else ():
            download(f"{self._url}/{name}", self._folder, self._checksums[name])

    def load(self, split: str) -> InMemory:
        part = "t10k" if split == "test" else "train"
        pixels = _read_idx(self._folder / f"{part}-images-idx3-ubyte.gz")
        labels = _read_idx(self._folder / f"{part}-labels-idx1-ubyte.gz")
        boundary = len(labels) - round(len(labels) * self._val_fraction)
        ids = torch.arange(len(labels))[
            {"train": slice(boundary), "val": slice(boundary, None), "test": slice(None)}[split]
        ]
        if self._fold and split != "test":
            ids = torch.from_numpy(np.flatnonzero(self._fold.mask(len(labels)) == (split == "val")))
        training = self.augments(split)
        return small_images(pixels[ids], labels[ids], ids, 255, self._shift * training, self._flip and training)

    def processors(self) -> dict[str, Any]:
        return {"image": grey_processor(28)}

    def info(self) -> dict[str, Any]:
        return {"num_classes": 10, "image_shape": [1, 28, 28]}


def _read_idx(path: Path) -> torch.Tensor:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read: {error}\ndataset.root must hold the four .gz files; leave it out to download them."
        ) from None
