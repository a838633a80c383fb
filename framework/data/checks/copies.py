"""Telling files apart by their content, so that copies under other names are found."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from framework.config.run_hash import full_digest
from framework.data.checks.images import in_threads
from framework.utils.files import write_text

_ENDS = 2**12  # Bytes at each end of a file.


def content_keys(root: Path, names: Sequence[str], cache: Path | None, is_prepared: bool) -> list[str]:
    """A text for each file, which only its copies share. Their order is random, and no name or date changes it.

    The preparing rank leaves them in the folder `cache`. Once it has, the others need not look at any file.
    """
    record = cache / f"{full_digest([str(root.resolve()), names])[:24]}.contents.json" if cache else None
    known = json.loads(record.read_bytes()) if record and record.exists() else {}
    if known and is_prepared:
        return list(known["keys"])
    stamps = full_digest(list(in_threads(len(names), lambda number: _stamp(root / names[number]))))
    if known.get("stamps") == stamps:
        return list(known["keys"])
    keys = list(in_threads(len(names), lambda number: _hash(root / names[number], whole=False)))
    counts = Counter(keys)
    tied = [number for number, key in enumerate(keys) if counts[key] > 1]
    for number, whole in zip(tied, in_threads(len(tied), lambda n: _hash(root / names[tied[n]], True)), strict=True):
        keys[number] += whole
    if record:
        write_text(record, json.dumps({"stamps": stamps, "keys": keys}))
    return keys


def _stamp(path: Path) -> list[int]:
    try:
        about = path.stat()
    except OSError:
        return []
    return [about.st_size, about.st_mtime_ns]


def _hash(path: Path, whole: bool) -> str:
    """A file's size and its two ends tell nearly all files apart, at a small part of the reading."""
    try:
        with path.open("rb") as file:
            if whole:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
            size = os.fstat(file.fileno()).st_size
            ends = [os.pread(file.fileno(), _ENDS, offset) for offset in (0, max(0, size - _ENDS))]
    except OSError:  # The check of the files reports it.
        return path.name
    return hashlib.sha256(b"".join([size.to_bytes(8), *ends])).hexdigest()[:16]
