"""Finding held-out files that are copies of training files."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from framework.data.checks.images import in_threads
from framework.utils.console import log

_TRIED, _SIZED, _READ = 200, 100_000, 2000  # Files of a held-out split; training files; those of a matching size.
_NOTABLE = 0.05


def warn_of_copies(root: Path, splits: Mapping[str, Sequence[str]]) -> None:
    def sizes(names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, in_threads(len(names), lambda n: (root / names[n]).stat().st_size), strict=True))

    def digest(name: str) -> bytes:
        return hashlib.blake2b((root / name).read_bytes()).digest()

    trained = sizes(splits.get("train", [])[:_SIZED])
    for split in ("val", "test"):
        names = splits.get(split, [])
        tried = sizes(names[:: -(-len(names) // _TRIED) or 1])
        shared = set(tried.values()).intersection(trained.values())
        known = set(map(digest, [name for name, size in trained.items() if size in shared][:_READ]))
        copies = [name for name, size in tried.items() if size in shared and digest(name) in known]
        if copies and (share := len(copies) / len(tried)) >= _NOTABLE:
            log.warning(
                f"About {share:.0%} of the {split} split's files are copies of training files, as {copies[0]} is."
            )
