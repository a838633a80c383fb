"""After a failure, a rank that holds the whole state of its last complete update saves it."""

import copy
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from framework.checkpoint.manager import Checkpointer, refuse_non_finite_weights
from framework.checkpoint.rescued import rescue_lock, write_alone
from framework.checkpoint.store import update_of
from framework.errors import Failure, LockstepError
from framework.step.logged import with_logged
from framework.step.loss_log import LossTotals, bad_loss
from framework.step.loss_tally import LossTally, OrderedTally
from framework.step.runner import StepRunner
from framework.training.state import TrainingState
from framework.training.undo import Undo
from framework.utils.console import EVERY_RANK, FILE_ONLY, log
from framework.utils.files import RunFolder, read_json, refresh

_RANK_ZERO_FIRST = 0.2  # Seconds. A callback of the user's may keep its state there alone.


class Phases:
    """The loop says where the state is whole. Without a rescue, nobody listens."""

    def begin_update(self) -> None:
        """From here to the first optimizer's step, what changes can be undone."""

    def begin_change(self) -> None:
        """The state is not whole until one of the next two."""

    def end_update(self) -> None:
        pass

    def end_validation(self, values: Mapping[str, Any]) -> None:
        pass


class Rescue(Phases):
    def __init__(
        self, state: TrainingState, step: StepRunner, checkpointer: Checkpointer, folder: RunFolder, log_interval: int
    ) -> None:
        self._state, self._checkpointer, self._folder, self._log_interval = state, checkpointer, folder, log_interval
        self._coordinator, self._is_on_cpu = step.backend.world.coordinator, step.backend.world.device.type == "cpu"
        self._start = self._coordinator.on_rank_zero("this start", self._last_start)
        self._undo = Undo(state.train_module)
        self._tally = OrderedTally(step.order) if step.order else LossTally(step.backend)
        step.tally, step.on_step = self._tally, self._before_step
        state.callbacks.logged.settles_each_update = True
        self._window = copy.deepcopy(state.losses.window)
        self._rows = list(state.unlogged_rows)  # Rank 0 may not have written these rows of the last update.
        self._is_whole, self._is_in_passes, self._has_bad_loss = True, False, False
        self._began, self.update_seconds = 0.0, 0.0

    def begin_update(self) -> None:
        self._undo.keep()
        self._is_whole, self._is_in_passes, self._began = True, True, time.monotonic()

    def begin_change(self) -> None:
        self._is_whole = False

    def end_update(self) -> None:
        state, self.update_seconds = self._state, time.monotonic() - self._began
        self._tally.add_to(self._window)
        self._rows = []
        if state.progress.update % self._log_interval == 0 and self._window.sums:
            self._has_bad_loss |= bool(bad_loss(self._window.sums))
            self._rows = [("train", state.training_values(self._window))]
            self._window = LossTotals()
        self._is_whole, self._is_in_passes = True, False

    def end_validation(self, values: Mapping[str, Any]) -> None:
        self._rows.append(("val", dict(values)))
        self._is_whole = True

    def is_due(self, failure: Failure) -> bool:
        """After an exception only its own rank knows whether the update went well. Otherwise, two ranks a node try."""
        if failure.kind == "error":
            return failure.rank == self._coordinator.rank
        return failure.kind in ("lost", "stuck") and self._coordinator.topology.local_rank < 2

    def save(self, failure: Failure) -> None:
        """Try to save the last update. This raises nothing, so the first error stays the one that is shown."""
        rank, seconds = self._coordinator.rank, self._checkpointer.settings.rescue_seconds
        speaks = failure.kind == "error" or rank == int(failure.rank == 0)
        try:
            if self._save(failure, seconds):
                log.warning(f"Rank {rank} has saved update {self._state.progress.update}.", extra=EVERY_RANK)
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
            message = f"Rank {rank} cannot save its last update: {cause}. The run goes on from the newest checkpoint."
            log.warning(message, extra=EVERY_RANK if speaks else FILE_ONLY)

    def _save(self, failure: Failure, seconds: float) -> bool:
        state, store, update = self._state, self._checkpointer.store, self._state.progress.update
        if not self._is_whole or (self._is_in_passes and not self._undo.restore()):
            raise LockstepError("the next one has changed a part of its state")
        if self._has_bad_loss or bad_loss(self._window.sums):
            raise LockstepError("a loss was not finite")
        with suppress(LockstepError):
            self._checkpointer.wait()
        if self._coordinator.rank and failure.rank and failure.kind != "error" and state.callbacks.keep_own_state:
            time.sleep(_RANK_ZERO_FIRST)
        pause = 0.02 + self._coordinator.world_size / 2000
        with rescue_lock(self._folder).acquire(timeout=seconds, poll_interval=pause):
            refresh(self._folder.checkpoints)
            if update <= max(map(update_of, store.newest_first()), default=0) or self._last_start() != self._start:
                return False
            if (best := state.early_stopping.best.update) not in (None, update) and not store.at(best):
                raise LockstepError(f"the best checkpoint, of update {best}, was not written")
            refuse_non_finite_weights(state.train_module)
            write_alone(self._folder, self._state_dict(), update, best)
        return True

    def _state_dict(self) -> dict[str, Any]:
        state, run = self._state, self._state.callbacks.state
        run.update, run.epoch = state.progress.update, state.progress.last_epoch
        logged = state.callbacks.logged
        logged.settle()
        rows = [
            (split, with_logged(values, logged.close_window(run.update)) if split == "train" else values)
            for split, values in self._rows
        ]
        own = {"rows": rows, "epoch_begun": state.epoch_begun}
        return state.state_dict() | {"window": asdict(self._window), "rescued": own}

    def _before_step(self) -> None:
        if not self._is_on_cpu:  # A collective that NCCL has aborted ends without an error, and without its sums.
            self._coordinator.raise_failure()
        self._is_whole = False

    def _last_start(self) -> list[Any]:
        """Identify the folder's latest start. Once another job has begun there, this one must write nothing."""
        starts = read_json(self._folder.record).get("starts", [])
        return [len(starts), *(start["time"] for start in starts[-1:])]
