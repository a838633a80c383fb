"""The installed packages. Reading them all is a tenth of a short run, so a folder is read only when it has changed."""

import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import EntryPoint


def versions() -> dict[str, str]:
    """Return each package's version by its name. Of two installed copies, the one that Python imports counts."""
    found: dict[str, str] = {}
    for folder, modified in _import_folders():
        found = _versions_in(folder, modified) | found
    return dict(sorted(found.items()))


def entry_points(group: str) -> list[EntryPoint]:
    """The group's entry points, in the order of the import path. Of two with one name and target, the first is kept."""
    found: dict[tuple[str, str], EntryPoint] = {}
    for folder, modified in _import_folders():
        for entry in _entry_points_in(folder, modified, group):
            found.setdefault((entry.name, entry.value), entry)
    return list(found.values())


def _import_folders() -> Iterator[tuple[str, int]]:
    """Each has its time of modification, which installing or removing a package changes."""
    for folder in map(os.path.abspath, sys.path):
        with suppress(OSError):
            yield folder, os.stat(folder).st_mtime_ns


@functools.lru_cache(maxsize=64)
def _versions_in(folder: str, modified: int) -> dict[str, str]:
    """Only two header lines are read: parsing each package's whole description would add a second to every start."""
    found = {}
    for package in importlib.metadata.distributions(path=[folder]):
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{field}: (.*)", text, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            found[name[1]] = version[1]
    return found


@functools.lru_cache(maxsize=64)
def _entry_points_in(folder: str, modified: int, group: str) -> list[EntryPoint]:
    packages = importlib.metadata.distributions(path=[folder])
    return [entry for package in packages for entry in package.entry_points.select(group=group)]
