"""A checkpoint that one rank writes alone, after its job has failed."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from filelock import FileLock, Timeout

from framework.checkpoint.format import Snapshot
from framework.checkpoint.store import CheckpointStore, checksum
from framework.utils.files import RunFolder, refresh

_STAGED = ".rescue"  # Not among the partial ones, which a save that rank 0 is finishing would remove.


def rescue_lock(folder: RunFolder) -> FileLock:
    """Survivors write in turn, and the next start waits for them."""
    return FileLock(folder.live / "rescue.lock")


def write_alone(folder: RunFolder, state: Mapping[str, Any], update: int, best_update: int | None) -> None:
    """Write a checkpoint without the other ranks, and remove none. The caller holds the rescue lock."""
    snapshot, staged = Snapshot(state, 0), folder.checkpoints / _STAGED
    shutil.rmtree(staged, ignore_errors=True)
    try:
        staged.mkdir(parents=True)
        snapshot.write_tensors(staged, None)
        snapshot.write_metadata(staged)
        files = {path.name: checksum(path) for path in staged.iterdir()}
        CheckpointStore(folder.checkpoints).commit(staged, update, files, {"best_update": best_update, "rescued": True})
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def after_any_rescue(folder: RunFolder, seconds: float) -> Iterator[None]:
    """A survivor that has frozen is waited for only so long."""
    refresh(folder.live)
    lock = rescue_lock(folder)
    with ExitStack() as stack:
        with suppress(Timeout):
            if os.path.exists(lock.lock_file):
                stack.enter_context(lock.acquire(timeout=seconds, poll_interval=0.02))
        shutil.rmtree(folder.checkpoints / _STAGED, ignore_errors=True)
        refresh(folder.checkpoints)
        yield
