"""Saving a checkpoint so that a kill or a full disk at any moment leaves the last good one in place."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.distributed.backends.base import Backend
from framework.errors import LockstepError
from framework.files import refresh
from framework.records.shelf import Shelf, checksum
from framework.training.saved_state import is_sharded, write_state


@dataclass
class Checkpointer:
    shelf: Shelf
    backend: Backend
    max_to_keep: int | None
    confirm_hold: Callable[[], None]

    def save(self, state: Mapping[str, Any], update: int, best_update: int | None) -> None:
        """Every rank calls this."""
        coordinator = self.backend.world.coordinator
        staged = Path(coordinator.on_rank_zero("begin checkpoint", lambda: self._stage(update)))
        try:
            files = {}
            for own_files in coordinator.gather("checkpoint written", self._write(state, staged)):
                files.update(own_files)
            coordinator.on_rank_zero("commit checkpoint", lambda: self._commit(staged, update, files, best_update))
        except BaseException as error:
            if coordinator.rank == 0:
                shutil.rmtree(staged, ignore_errors=True)  # On a full disk, this makes room for the status.
            if cause := _disk_trouble(error):
                raise LockstepError(
                    f"could not write a checkpoint in {staged.parent}: {cause}. The last good one is intact. "
                    "Make room, and run the same command again."
                ) from error
            raise

    def find(self) -> Path | None:
        """The newest whole checkpoint, by rank 0's choice."""

        def choose() -> str | None:
            self.shelf.discard_unfinished()
            if found := self.shelf.newest_whole():
                self.shelf.set_aside_after(found)
            return str(found) if found else None

        coordinator = self.backend.world.coordinator
        with coordinator.patient():
            chosen = coordinator.on_rank_zero("find checkpoint", choose)
        return Path(chosen) if chosen else None

    def _stage(self, update: int) -> str:
        self.confirm_hold()
        return str(self.shelf.stage(str(update)))

    def _write(self, state: Mapping[str, Any], staged: Path) -> dict[str, str]:
        """Return the checksums of the files that this rank wrote."""
        rank = self.backend.world.coordinator.rank
        if rank and not self.backend.shards_state:
            return {}
        refresh(staged.parent)
        write_state(state, staged, rank, collective=self.backend.shards_state)
        shards = set(staged.glob("__*.distcp"))
        own = {*staged.glob(f"__{rank}_*.distcp"), *(set(staged.iterdir()) - shards if rank == 0 else ())}
        return {path.name: checksum(path) for path in own}

    def _commit(self, staged: Path, update: int, files: dict[str, str], best_update: int | None) -> None:
        self.confirm_hold()
        self.shelf.commit(staged, update, files, {"best_update": best_update})
        self.shelf.prune(self.max_to_keep)


def refuse_non_finite_weights(learner: nn.Module) -> None:
    """A gradient can overflow while the loss stays finite."""
    for name, parameter in learner.named_parameters():
        local = parameter.to_local() if is_sharded(parameter) else parameter  # type: ignore[attr-defined]
        if not torch.isfinite(local).all():
            raise LockstepError(
                f"the weights of {name} are not finite, so no checkpoint was written. "
                "Lower the learning rate, or set training.clip_norm."
            )


def _disk_trouble(error: BaseException) -> str | None:
    if isinstance(error, OSError):
        return error.strerror
    # This is all that torch.save says of a write that was cut short.
    is_short_write = isinstance(error, RuntimeError) and "unexpected pos" in str(error)
    return "No space left on device, or in the quota" if is_short_write else None
