"""Saving a checkpoint so that a kill or a full disk at any moment leaves the last good one in place."""

import shutil
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from framework.checkpoint.format import Snapshot
from framework.checkpoint.rescued import after_any_rescue
from framework.checkpoint.store import MANIFEST, CheckpointStore, checksum
from framework.config.schema import Checkpoint
from framework.distributed.backends.base import Backend
from framework.errors import LockstepError, full_disk
from framework.utils.devices import fetch
from framework.utils.files import RunFolder, read_json, refresh
from framework.utils.memory import available_memory
from framework.utils.sharded import local_part

_SMALL_STATE = 64 * 2**20  # Bytes. On a CPU, the copy of a larger one would take memory from the model.


@dataclass
class Checkpointer:
    store: CheckpointStore
    backend: Backend
    settings: Checkpoint
    confirm_lock: Callable[[], None]
    _writing: tuple[threading.Thread, Future[None]] | None = None

    def save(self, state: Mapping[str, Any], update: int, best_update: int | None, last: bool) -> None:
        """Every rank calls this. Unless this is the `last` save, the writing may go on after it returns."""
        self.wait()
        coordinator = self.backend.world.coordinator
        snapshot = Snapshot(state, coordinator.rank) if coordinator.rank == 0 or self.backend.shards_state else None
        in_background = snapshot is not None and not last and self._can_copy(snapshot)
        if snapshot and in_background:
            snapshot.copy_to_host()
        staged = Path(coordinator.on_rank_zero("begin checkpoint", lambda: self._stage(update)))
        if snapshot and in_background:
            self._writing = _in_thread(lambda: self._write(snapshot, staged, update, best_update))
        elif snapshot:
            self._write(snapshot, staged, update, best_update)

    def check(self) -> None:
        """Raise if the write in the background has failed."""
        if self._writing and self._writing[1].done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self._writing[0].join()
            (_, outcome), self._writing = self._writing, None
            outcome.result()

    def close(self) -> None:
        """A checkpoint from before a failure is a good one, so it is finished; a second Ctrl-C waits for nothing."""
        failure = self.backend.world.coordinator.failure
        if self._writing and not (failure and failure.kind == "interrupted"):
            self._writing[0].join()

    def find(self, folder: RunFolder) -> Path | None:
        """The newest whole checkpoint, by rank 0's choice."""

        def choose() -> str | None:
            with after_any_rescue(folder, self.settings.rescue_seconds):
                self.store.discard_unfinished()
                if found := self.store.newest_whole():
                    self.store.set_aside_after(found)
                    if read_json(found / MANIFEST).get("rescued"):
                        self.store.prune(self.settings.max_to_keep)
            return str(found) if found else None

        coordinator = self.backend.world.coordinator
        with coordinator.no_timeout():
            chosen = coordinator.on_rank_zero("find checkpoint", choose)
        return Path(chosen) if chosen else None

    def _can_copy(self, snapshot: Snapshot) -> bool:
        if self.settings.background != "auto":
            return self.settings.background
        world = self.backend.world
        if world.device.type == "cpu":
            return snapshot.nbytes <= _SMALL_STATE
        copies = world.coordinator.topology.local_size if self.backend.shards_state else 1
        return 2 * copies * snapshot.nbytes <= available_memory()

    def _stage(self, update: int) -> str:
        self.confirm_lock()
        return str(self.store.stage(str(update)))

    def _write(self, snapshot: Snapshot, staged: Path, update: int, best_update: int | None) -> None:
        """It may run beside training, so it uses neither the coordinator nor the gradients' process group."""
        rank = self.backend.world.coordinator.rank
        try:
            refresh(staged.parent)
            snapshot.write_tensors(staged, self.backend.saving_group)
            files = self._checksums_of_shards(staged)
            if rank == 0:
                snapshot.write_metadata(staged)
                files |= {path.name: checksum(path) for path in staged.iterdir() if path.name not in files}
                self.confirm_lock()
                self.store.commit(staged, update, files, {"best_update": best_update})
                self.store.prune(self.settings.max_to_keep)
        except BaseException as error:
            if rank == 0:
                shutil.rmtree(staged, ignore_errors=True)  # On a full disk, this makes room for the status.
            if cause := _disk_trouble(error):
                raise LockstepError(
                    f"could not write a checkpoint in {staged.parent}: {cause}. The last good one is intact. "
                    "Make room, and run the same command again."
                ) from error
            raise

    def _checksums_of_shards(self, staged: Path) -> dict[str, str]:
        """Each rank reads what it wrote."""
        coordinator, group = self.backend.world.coordinator, self.backend.saving_group
        everyone = [{path.name: checksum(path) for path in staged.glob(f"__{coordinator.rank}_*.distcp")}]
        if group is not None:
            everyone *= coordinator.world_size
            dist.all_gather_object(everyone, everyone[0], group)
        return {name: value for files in everyone for name, value in files.items()}


def _in_thread(work: Callable[[], None]) -> tuple[threading.Thread, Future[None]]:
    """Run `work` in a daemon thread. At exit, Python would wait for an executor's, even on a dead disk."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="lockstep-checkpoint", daemon=True)
    thread.start()
    return thread, outcome


def refuse_non_finite_weights(train_module: nn.Module) -> None:
    """A gradient can overflow while the loss stays finite."""
    parameters = dict(train_module.named_parameters())
    verdicts = fetch([torch.isfinite(local_part(parameter)).all() for parameter in parameters.values()])
    for name, is_finite in zip(parameters, verdicts, strict=True):
        if not is_finite:
            raise LockstepError(
                f"the weights of {name} are not finite, so no checkpoint was written. "
                "Lower the learning rate, or set training.clip_norm."
            )


def _disk_trouble(error: BaseException) -> str | None:
    cause = error if isinstance(error, OSError) else full_disk(error)
    return cause.strerror if cause else None
