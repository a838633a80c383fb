"""The training loop."""

import signal
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from framework.checkpoint.manager import Checkpointer, refuse_non_finite_weights
from framework.config.schema import Training
from framework.data.loading.batches import LocalBatch, MicroBatch
from framework.data.loading.loaders import DataLoader
from framework.distributed.control.coordinator import SAVE_ONLY, Coordinator
from framework.errors import Interrupted
from framework.evaluation.evaluator import Evaluator
from framework.step.logged import logged_means, with_logged
from framework.step.loss_log import to_floats
from framework.step.runner import StepRunner
from framework.training.data_wait import DataWait
from framework.training.early_stop import watched_value
from framework.training.first_update import FirstUpdateCheck
from framework.training.reporting import Reporter
from framework.training.rescue import Phases
from framework.training.saved_model_check import SavedModelCheck
from framework.training.speed import Speedometer
from framework.training.state import TrainingState
from framework.training.unfreezing import Unfreezing
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.seeding import key, seed_all

TIME_LIMIT = signal.SIGALRM  # Stands for training.max_minutes among the signals, and in the exit code.


class AgreedStop(Interrupted):
    """Raised on every rank at one safe point, so that they can still save together."""


class Pruned(Exception):
    """Raised on every rank after one validation: the sweep gives this trial up."""


@dataclass
class Trainer:
    settings: Training
    state: TrainingState
    loader: DataLoader
    step: StepRunner
    evaluator: Evaluator
    checkpointer: Checkpointer
    reporter: Reporter
    data_wait: DataWait
    coordinator: Coordinator
    started_at: float
    unfreezing: Unfreezing | None = None
    should_prune: Callable[[], bool] | None = None  # Rank 0 alone calls it, after each validation.
    phases: Phases = field(default_factory=Phases)
    validations: dict[int, dict[str, Any]] = field(default_factory=dict)  # The latest and the best, by update.
    _unsaved: bool = False
    _save_due: bool = False
    _saved_at: float = field(default_factory=time.monotonic)
    _latest: MicroBatch | None = None  # One micro-batch of the latest update, for the check of `model/`.

    def __post_init__(self) -> None:
        self._check_saved_model = SavedModelCheck(self.state.train_module, self.state.attributes, self.step.backend)
        self._speed = Speedometer(self.step.backend.world, self.state.progress.update)

    def run(self) -> None:
        """Train to the end, and save. An agreed stop saves too, and raises `Interrupted`."""
        try:
            self._train()
        except AgreedStop as stop:
            self._save(last=True)
            update = self.state.progress.update
            saved = (
                f"Saved at update {update}; the same command goes on from there." if update else "No update was made."
            )
            raise Interrupted(stop.exit_code - 128, f"{stop} {saved}") from None

    def begin(self) -> None:
        """Start the callbacks and check the model. Call this once, before the first `update`."""
        progress = self.state.progress
        self.state.callbacks.state.update, self.state.callbacks.state.epoch = progress.update, progress.last_epoch
        seed_all(key(self.settings.seed, "start"), self.state.callbacks.state.device)
        self.state.callbacks.call("on_start")
        if progress.update:
            self.state.callbacks.logged.forget()  # An unbroken run has not called the hook here.
        for item in self.state.optimizers.named.values():
            item.restore_added_groups()
        self._check_saved_model(None)

    def _train(self) -> None:
        progress = self.state.progress
        self.begin()
        check = FirstUpdateCheck(self.state.train_module.model, self.state.optimizers, self.step.backend)
        for split, values in self.state.unlogged_rows:
            self.reporter.log(progress.update, split, values)
        if self.settings.evaluate_at_start and progress.update == 0:
            self._validate_at_start()
        self._validate_if_due()
        with closing(self.loader.local_batches(progress.position, self.settings.max_epochs)) as local_batches:
            while not self.state.limit_reached(self.settings):
                self.safe_point()
                if self._save_due:
                    self._save()
                self.coordinator.update = progress.update + 1
                self.update(self.data_wait.next(local_batches))
                self.data_wait.end_update()
                if progress.update == 1:
                    check()
                    self._check_saved_model(self._latest)
                if progress.update % self.settings.log_interval == 0:
                    self._log_training(new_window=True)
                elif progress.update >= self._speed.due_at and not self.state.limit_reached(self.settings):
                    self._preview_training()
                self._validate_if_due()
                if self.settings.checkpoint_interval and progress.update % self.settings.checkpoint_interval == 0:
                    self._save_due = True
        self._log_training(new_window=False)  # An extended run fills this window, as an uninterrupted one would.
        self.step.finish()
        self.state.train_module.zero_grad()  # The export needs their room.
        self._save(last=True)

    def safe_point(self) -> None:
        """Between two updates or two batches of an evaluation, where all ranks can stop together."""
        self._watch_clock()
        self.checkpointer.check()
        pause = self.coordinator.safe_point()
        if pause == SAVE_ONLY:
            self._save_due = True
        elif pause:
            raise AgreedStop(pause, "Reached training.max_minutes." if pause == TIME_LIMIT else "")

    def report_evaluation(self, split: str, values: dict[str, Any], quiet: bool = False) -> None:
        """Report an evaluation, once the callbacks have seen it. Every rank calls this."""
        update, diagnostics = self.state.progress.update, self.evaluator.diagnostics
        self.reporter.log(update, split, values, quiet)
        diagnostics.pictures |= self.state.callbacks.logged.take_pictures().get(update, {})
        self.reporter.show(update, split, diagnostics)

    def pass_on_pictures(self, split: str) -> None:
        """Give the loggers the pictures that callbacks have logged. Every rank calls this."""
        for update, pictures in self.state.callbacks.logged.take_pictures().items():
            self.reporter.log_pictures(update, split, pictures)

    def update(self, local_batch: LocalBatch) -> None:
        """Make one update, with its callbacks and schedules."""
        state, progress, callbacks = self.state, self.state.progress, self.state.callbacks
        run = callbacks.state
        run.update, run.epoch = progress.update + 1, progress.epoch
        run.batches = local_batch.for_callbacks
        self._latest = local_batch.micro_batches[0]
        if self.unfreezing:
            self.unfreezing.before_update(progress.epoch, progress.batch_in_epoch == 0)
        if progress.batch_in_epoch == 0 and not state.epoch_begun:
            self.phases.begin_change()
            self._call_keyed("on_epoch_start")
            state.epoch_begun = True
        self.phases.begin_update()
        before_step = callbacks.before_step if callbacks.has("before_step") else None
        ends_line = run.update % self.settings.log_interval == 0 or run.update in (1, run.total_updates)
        self.step.gradient_norms = {} if ends_line else None
        losses = self.step.run(run.update, local_batch, before_step)
        self.phases.begin_change()
        progress.advance(local_batch.ends_epoch)
        state.epoch_begun = False
        self._unsaved = True
        callbacks.call("after_update")
        state.last_rates, state.last_norms = state.optimizers.rates(), self.step.gradient_norms or {}
        if state.last_norms:
            to_floats([state.last_norms])
        state.optimizers.advance_schedules(progress.update, progress.epoch, local_batch.ends_epoch)
        if local_batch.ends_epoch:
            self._call_keyed("on_epoch_end")
        interval = self.settings.evaluation_interval
        progress.evaluation_due = progress.update % interval == 0 if interval else local_batch.ends_epoch
        if not (progress.evaluation_due and "val" in self.evaluator.loaders):
            self._finish_epoch()
        progress.stop_requested = callbacks.own_vote
        self.phases.end_update()
        state.losses.add(losses)  # This and the vote may wait for other ranks, so the state is whole by now.
        progress.stop_requested, is_urgent = callbacks.vote()
        if is_urgent:
            self._settle_callbacks()
        rolled_out = self.step.rolled_out
        self._speed.add(local_batch, rolled_out.tokens if rolled_out else None)
        if rolled_out and ends_line:
            self.reporter.log_texts(run.update, "train", rolled_out.examples)
        self.reporter.note_update()

    def _finish_epoch(self) -> None:
        """If the last update has ended one."""
        progress, callbacks = self.state.progress, self.state.callbacks
        if progress.batch_in_epoch == 0 and callbacks.has("after_epoch"):
            callbacks.logged.settle()  # What was logged until now belongs to the training line.
            self._call_keyed("after_epoch")
            if values := with_logged({}, callbacks.logged.take_values()):
                self.reporter.log(progress.update, "epoch", values)

    def _call_keyed(self, hook: str) -> None:
        callbacks = self.state.callbacks
        if callbacks.has(hook):
            seed_all(key(self.settings.seed, hook, callbacks.state.epoch), callbacks.state.device)
            callbacks.call(hook)

    def _log_training(self, new_window: bool) -> None:
        state, update, logged = self.state, self.state.progress.update, self.state.callbacks.logged
        self._settle()
        self.reporter.note_data_wait(self.data_wait.take_share())
        self.reporter.note_speed(self._speed.read(update))
        own = logged.close_window(update) if new_window else logged_means(logged.window.sums)
        if state.losses.window.sums:
            self.reporter.log(update, "train", with_logged(state.training_values(state.losses.window), own))
        if new_window:
            state.losses.start_window()

    def _preview_training(self) -> None:
        """The next line as it stands. Looking at it changes none of its digits."""
        state = self.state
        self._settle()
        self.reporter.note_speed(self._speed.read(state.progress.update))
        own = logged_means(state.callbacks.logged.window.sums)
        if state.losses.window.sums:
            self.reporter.preview(with_logged(state.training_values(state.losses.window), own))

    def _settle(self) -> None:
        self.state.losses.settle()
        self._settle_callbacks()

    def _settle_callbacks(self) -> None:
        self.state.callbacks.logged.settle()
        self.pass_on_pictures("train")

    def _validate_at_start(self) -> None:
        """Early stopping, schedulers and callbacks do not see it, so that the run ends as it would without."""
        self.reporter.log(0, "val", self.evaluator.score("val", self.safe_point))
        self.reporter.show(0, "val", self.evaluator.diagnostics)

    def _validate_if_due(self) -> None:
        if not self.state.progress.evaluation_due or "val" not in self.evaluator.loaders:
            return
        self._preview_training()
        with self._speed.paused():
            self._validate()

    def _validate(self) -> None:
        state, progress = self.state, self.state.progress
        with state.callbacks.evaluation_weights_in_place():
            values = self.evaluator.score("val", self.safe_point)
        self.phases.begin_change()
        seed_all(key(self.settings.seed, "evaluated", progress.update), state.callbacks.state.device)
        state.callbacks.after_validation(values)  # First, so that what it logs can be watched.
        values = with_logged(values, state.callbacks.logged.take_values())
        state.early_stopping.observe(progress.update, values)
        best = state.early_stopping.best.update
        self.validations = {update: old for update, old in self.validations.items() if update == best}
        self.validations[progress.update] = values
        for item in state.optimizers.named.values():
            if item.scheduler and item.watches_validation:
                item.scheduler.step(watched_value(values, item.plateau_metric, f"{item.scheduler_key}.metric"))
        self._finish_epoch()
        progress.evaluation_due, progress.evaluated_at, self._unsaved = False, progress.update, True
        progress.stop_requested |= state.callbacks.own_vote
        self.phases.end_validation(values)
        self.report_evaluation("val", values)
        progress.stop_requested |= state.callbacks.vote()[0]
        if best == progress.update:
            self._save()
        if state.early_stopping.exhausted:
            log.info(f"Stopping early: {self.settings.early_stop.metric} was best at update {best}.")
        goes_on = not state.limit_reached(self.settings)
        if goes_on and self.should_prune and self.coordinator.on_rank_zero("pruning", self.should_prune):
            self._save(last=True)
            raise Pruned

    @doing("saving a checkpoint")
    def _save(self, last: bool = False) -> None:
        self._save_due, state = False, self.state
        if self._unsaved:
            self._settle()
            # Rank 0 knows of a bad loss, which says more than the bad weights that follow from it.
            self.coordinator.barrier("losses checked")
            self._check_saved_model(self._latest)  # Before every save, since any checkpoint may become `model/`.
            with self.checkpointer.backend.plain_state():
                refuse_non_finite_weights(state.train_module)
                best = state.early_stopping.best.update
                self.checkpointer.save(state.state_dict(), state.progress.update, best, last)
        if last:
            # Every rank must know that the save is whole before any reports a stop and leaves.
            self.checkpointer.wait()
            self.coordinator.barrier("checkpoint written")
        self._unsaved, self._saved_at = False, time.monotonic()

    def _watch_clock(self) -> None:
        """Only rank 0's clock counts, since the ranks' clocks would name different updates."""
        if self.coordinator.rank != 0:
            return
        now, limit, period = time.monotonic(), self.settings.max_minutes, self.settings.checkpoint_minutes
        if limit and time.time() - self.started_at > 60 * limit:
            self.coordinator.request_pause(TIME_LIMIT)
        elif period and now - self._saved_at > 60 * period:
            self._saved_at = now
            self.coordinator.request_pause(SAVE_ONLY)
