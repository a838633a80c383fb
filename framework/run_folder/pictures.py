"""`pictures/`: those that a run's own code has logged, each as UPDATE-SPLIT-NAME.png."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from framework.utils.files import RunFolder, replacing

_FILE_NAME = re.compile(r"(\d+)-([a-z]+)-(.+)\.png")


class StoredPicture(NamedTuple):
    update: int
    split: str
    name: str
    path: Path


def store_pictures(folder: RunFolder, update: int, split: str, pictures: Mapping[str, Any]) -> None:
    for name, picture in pictures.items():
        with replacing(folder.pictures / f"{update:08}-{split}-{quote(name, safe='')}.png") as partial:
            picture.save(partial, "PNG")


def stored_pictures(folder: RunFolder) -> list[StoredPicture]:
    """The earliest come first."""
    found = ((_FILE_NAME.fullmatch(path.name), path) for path in folder.pictures.glob("*.png"))
    return sorted(StoredPicture(int(name[1]), name[2], unquote(name[3]), path) for name, path in found if name)


def drop_pictures_after(folder: RunFolder, update: int) -> None:
    for picture in stored_pictures(folder):
        if picture.update > update:
            picture.path.unlink()
