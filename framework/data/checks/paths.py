"""Finding the file that a cell names, as the system that the table came from would."""

import os
import re
import threading
import unicodedata
from collections.abc import Collection
from pathlib import Path

from framework.data.remote.copies import fetch_named
from framework.errors import abridge
from framework.utils.files import is_url


class FileFinder:
    """Windows writes backslashes, macOS spells accents its own way, and both ignore letter case.

    Many tables also leave out a file's ending, which may then be any of `suffixes`.
    """

    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        self._folder, self._suffixes = folder, suffixes
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._listing = threading.Lock()
        self.renamed: dict[str, str] = {}  # The names that were found under another spelling.

    def __call__(self, name: str) -> Path:
        """Raises ValueError for a name that can lead to no file, or to several."""
        if is_url(name):
            raise ValueError("it is a URL. Download the files, and name their paths")
        try:
            if (self._folder / name).exists():
                return self._folder / name
        except OSError:
            raise ValueError("it cannot be a file's name") from None
        if re.match(r"[A-Za-z]:[\\/]|\\\\\w", name):
            raise ValueError("it starts with a Windows drive. Write it from the folder that holds the files")
        if fetch_named(self._folder, name):
            return self._folder / name
        path = Path()
        for part in Path(name.replace("\\", "/")).parts:
            path /= self._spelling(self._folder / path, part)
        self.renamed[name] = str(path)
        return self._folder / path

    def _spelling(self, folder: Path, name: str) -> str:
        if (folder / name).exists():
            return name
        with self._listing:
            if folder not in self._listings:
                self._listings[folder] = self._list(folder)
        found = self._listings[folder].get(_folded(name), [name])
        same_case = [other for other in found if _composed(name) in map(_composed, (other, Path(other).stem))]
        if len(found := same_case or found) > 1:
            raise ValueError(f"it could mean {abridge(sorted(found))}. Write the whole name")
        return found[0]

    def _list(self, folder: Path) -> dict[str, list[str]]:
        listing: dict[str, list[str]] = {}
        for name in os.listdir(folder) if folder.is_dir() else ():
            stem, suffix = os.path.splitext(folded := _folded(name))
            for key in (folded, stem) if suffix in self._suffixes else (folded,):
                listing.setdefault(key, []).append(name)
        return listing


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return _composed(name).casefold()
