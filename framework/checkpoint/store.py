"""The checkpoints of a run folder: which exist, whether they are whole, and which to keep."""

import re
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from framework.errors import DataError, LockstepError, NewerFormat
from framework.utils.console import log
from framework.utils.files import FORMAT_VERSION, flush_to_disk, read_json, write_json

MANIFEST = "manifest.json"
# Saving an update again adds a revision, because a folder cannot be replaced in one step.
_NAME = re.compile(r"update-(\d+)(?:\.(\d+))?")


def checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return f"{path.stat().st_size}:{value:08x}"


def update_of(checkpoint: Path) -> int:
    return _number(checkpoint)[0]


def _number(checkpoint: Path) -> tuple[int, int]:
    match = _NAME.fullmatch(checkpoint.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None."""
    try:
        files = read_json(checkpoint / MANIFEST)["files"]
    except NewerFormat:
        raise
    except (KeyError, DataError):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != expected:
            return f"{name} does not match its checksum"
    return None


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def newest_first(self) -> list[Path]:
        found = [path for path in self._folder.glob("update-*") if _NAME.fullmatch(path.name)]
        return sorted(found, key=_number, reverse=True)

    def at(self, update: int | None) -> Path | None:
        return next((path for path in self.newest_first() if update_of(path) == update), None)

    def newest_whole(self) -> Path | None:
        candidates = self.newest_first()
        for checkpoint in candidates:
            if not (problem := damage(checkpoint)):
                return checkpoint
            log.warning(f"{checkpoint} is damaged: {problem}. Trying the checkpoint before it.")
        if candidates:
            raise LockstepError(
                f"every checkpoint in {self._folder} is damaged. Restore one, or set checkpoint.resume=false."
            )
        return None

    def set_aside_after(self, good: Path) -> None:
        """Rename the damaged checkpoints that are newer than `good`; they stay for the user to look at."""
        for checkpoint in self.newest_first():
            if _number(checkpoint) > _number(good):
                checkpoint.rename(unused_name(checkpoint.with_name(f"damaged-{checkpoint.name}")))

    def stage(self, name: str) -> Path:
        """An empty folder beside the checkpoints, on their disk. What earlier saves left unfinished goes."""
        self.discard_unfinished()
        staged = self._folder / f".partial-{name}"
        staged.mkdir(parents=True)
        return staged

    def discard_unfinished(self) -> None:
        for leftover in self._folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def commit(self, staged: Path, update: int, files: dict[str, str], notes: dict[str, Any]) -> Path:
        write_json(staged / MANIFEST, {"format_version": FORMAT_VERSION, "update": update, **notes, "files": files})
        earlier = self.at(update)
        revision = f".{_number(earlier)[1] + 1}" if earlier else ""
        checkpoint = staged.rename(self._folder / f"update-{update:08}{revision}")
        flush_to_disk(self._folder)
        return checkpoint

    def prune(self, max_to_keep: int | None) -> None:
        """Keep the newest, and the best that any of those refers to: a resume may start from either."""
        checkpoints = self.newest_first()
        latest_revisions = list({update_of(path): path for path in reversed(checkpoints)}.values())[::-1]
        newest = latest_revisions[:max_to_keep]
        best = set(_best_updates(newest))
        kept = {*newest, *(path for path in latest_revisions if update_of(path) in best)}
        for checkpoint in checkpoints:
            if checkpoint not in kept:
                # Renamed first, so that a kill leaves no half-deleted folder under a checkpoint's name.
                checkpoint.rename(self._folder / f".partial-old-{checkpoint.name}")
        self.discard_unfinished()


def _best_updates(checkpoints: Iterable[Path]) -> Iterable[int | None]:
    for checkpoint in checkpoints:
        try:
            yield read_json(checkpoint / MANIFEST).get("best_update")
        except DataError:
            continue


def unused_name(path: Path) -> Path:
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
