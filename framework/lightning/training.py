"""A module's training hooks, in Lightning's order: a runner for those of a batch, and a callback for the others."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from framework.contracts import RunState
from framework.data.loading.batches import LocalBatch, MicroBatch, SampleReader
from framework.data.loading.streams import is_stream
from framework.errors import LockstepError, SettingError, abridge
from framework.lightning.classes import defines
from framework.lightning.journal import Key, Record
from framework.lightning.merging import LOSS, Merger
from framework.lightning.optimizers import ConfiguredOptimizer, Schedules
from framework.lightning.steps import BATCH, OUTPUT, PART, Part, Steps, described, of_all_ranks
from framework.lightning.target_counts import TargetCounts, divisors_for
from framework.lightning.trial import DRAW, PartsTrial, switches
from framework.lightning.whole_batches import SwitchingLoader
from framework.lightning.writes import share_unsaved_buffers
from framework.step.closure_runner import ClosureRunner
from framework.step.loss_log import MicroBatchLoss
from framework.step.runner import BeforeStep, StepRunner
from framework.step.transfer import to_device
from framework.utils.console import log
from framework.utils.devices import autocast, is_out_of_memory
from framework.utils.process_state import scratch_buffers
from framework.utils.seeding import key, seed_all


class Runner(StepRunner):
    reader: SampleReader  # It reads the training split.
    loader: SwitchingLoader
    accepts_parts = False  # Whether the config has set the size of a step's batch itself.

    def run(self, update: int, local_batch: LocalBatch, before_step: BeforeStep) -> list[MicroBatchLoss]:
        steps: Steps = self.train_module.rule
        trainer, events = steps.trainer, dict[Key, Any]()
        trainer.global_step, trainer.is_last_batch, steps.samples = update - 1, local_batch.ends_epoch, local_batch.size
        steps.records, steps.step_values = {}, {}
        if defines(steps.module, "on_train_batch_start") and not steps.starts_batch_in_step:
            self.on_step()  # A rescue cannot undo what this hook does.
            seed_all(key(self._settings.seed, "batch", update), self._device)
            steps.start_batch(None)
        has_tried = _is_cut(local_batch) and self._try_if_due()
        if _is_cut(local_batch) and self._merger.needs_whole:
            local_batch = self.loader.switch()

        def commit() -> None:
            if steps.records:
                records, steps.records = of_all_ranks(self.backend, steps.records), {}
                if len(records) > 1 and not self.accepts_parts:
                    self._check_new_terms(records, has_tried)
                elif steps.merger and steps.merger.needs_whole and self.backend.world.size > 1:
                    share_unsaved_buffers(steps.module, self.backend)
                events.update(steps.commit(records))

        def after_passes(name: str) -> None:
            commit()
            optimizer = self.optimizers.named[name].optimizer
            steps.call("on_before_zero_grad", optimizer)
            steps.call("on_after_backward")
            steps.call("on_before_optimizer_step", optimizer)
            if before_step:
                before_step(name)

        losses = super().run(update, self._marked(update, local_batch), after_passes)
        commit()
        trainer.global_step = update
        for item in self.optimizers.named.values():
            if isinstance(item, ConfiguredOptimizer):
                item.after_batch(steps.batch_idx, trainer.current_epoch, local_batch.ends_epoch)
        steps.call("on_train_batch_end", events.get(OUTPUT), events.get(BATCH), steps.batch_idx)
        steps.batch_idx += 1
        Schedules(steps, trainer.lr_scheduler_configs).step("step", steps.batch_idx, watching=True)
        return losses

    def _marked(self, update: int, local_batch: LocalBatch) -> LocalBatch:
        """Each micro-batch, with its place in the whole batch."""
        steps, size, counts = self.train_module.rule, local_batch.size, None
        if _is_cut(local_batch) and steps.merger.counts_targets:
            own = {item.number: self._count_targets(update, item) for item in local_batch.micro_batches}
            counts = of_all_ranks(self.backend, own)

        def marked(item: MicroBatch) -> MicroBatch:
            samples = len(item.indices)
            part = Part(item.number, samples, size, divisors_for(counts, samples / size) if counts else ())
            return item._replace(batch={**item.batch, PART: part})

        return local_batch._replace(micro_batches=list(map(marked, local_batch.micro_batches)))

    def _count_targets(self, update: int, item: MicroBatch) -> list[float]:
        """A forward pass of its own, since the step makes its targets itself and no part knows the others' counts."""
        self._seed_pass(update, item)
        counts, root = TargetCounts(len(item.indices)), self.train_module
        batch = to_device(copy.deepcopy(item.batch), self._device)  # A step may write to its batch.
        with scratch_buffers(root), autocast(self._device.type, root.dtype), torch.no_grad():
            root.rule.train_on(batch, len(item.indices), counts)
        return counts.counts

    @property
    def _merger(self) -> Merger:
        merger: Merger = self.train_module.rule.merger
        return merger

    @functools.cached_property
    def _trial(self) -> PartsTrial:
        return PartsTrial(self.train_module.rule, self.reader, self._settings.batch_size)

    def _try_if_due(self) -> bool:
        """Run the trial before the first cut, and again when the module has changed. Return whether it has run."""
        steps = self.train_module.rule
        if steps.merger and (self.accepts_parts or steps.merger.needs_whole):
            return False
        if not (new := self.backend.share(switches(steps) - (steps.merger.tried if steps.merger else set()), 0)):
            return False
        if cause := self._learn_to_merge():
            dataset, size = self.reader.dataset, self._settings.batch_size
            if steps.batch_idx and is_stream(dataset) and hasattr(dataset, "shard") and self.backend.world.size > 1:
                raise self._too_late(cause)  # Its shards cannot be joined in the middle of an epoch.
            log.info(
                f"In training_step(), {cause}, so each step now gets the whole batch, and more workers add no speed. "
                f"To give each worker a batch of its own, as Lightning does, set training.micro_batch_size={size} "
                f"training.batch_size={size * self.backend.world.dp_size}."
            )
        self._merger.tried |= new
        return True

    def _check_new_terms(self, records: list[Record], has_tried: bool) -> None:
        """A term that nothing has announced shows in the size of the graph, before the optimizer has used it."""
        before, new = self._merger, {record.operations for record in records} - self._merger.tried
        if new and not has_tried:
            cause, now = self._learn_to_merge(), self._merger
            if cause or (now.ways.get(LOSS), now.counts_targets) != (before.ways.get(LOSS), before.counts_targets):
                raise self._too_late(cause or "the loss adds up in another way than before")
        self._merger.tried |= new

    def _too_late(self, cause: str) -> SettingError:
        problem = f"from update {self.train_module.rule.trainer.global_step + 1} on, in training_step(), {cause}."
        remedy = f"set training.micro_batch_size={self._settings.batch_size} checkpoint.resume=force."
        return SettingError("training.micro_batch_size", f"{problem}\nTo go on with whole batches, {remedy}")

    def _learn_to_merge(self) -> str:
        """Return why a batch must stay whole, or an empty string."""
        steps, cause = self.train_module.rule, ""
        old = steps.merger or Merger()
        try:
            merger, unexplained = self._trial.again() if steps.merger else self._trial.run(not self.accepts_parts)
        except Exception as error:
            if isinstance(error, LockstepError) or is_out_of_memory(error):
                raise
            merger, unexplained, cause = Merger(), [], f"a part of a batch raises {type(error).__name__}"
        merger, unexplained, cause = self.backend.share((merger, unexplained, cause), 0)
        # A running sum that has grown would now fail by its rounding alone.
        unexplained = [path for path in unexplained if path == LOSS or path not in old.ways]
        cause = "" if self.accepts_parts else next(filter(None, map(_against_cutting, unexplained)), cause)
        merger.ways |= dict.fromkeys(unexplained, "mean")
        names = sorted({described(path) for path in unexplained if path != DRAW and path[0] != "written"})
        if names and not cause:
            log.info(f"A batch is cut into parts, and the mean over its parts is taken of {abridge(names)}.")
        ways = merger.ways | old.ways | {LOSS: merger.ways.get(LOSS, old.ways.get(LOSS, "mean"))}
        steps.merger = Merger(ways, merger.counts_targets or old.counts_targets, bool(cause), old.tried)
        return cause


def _is_cut(local_batch: LocalBatch) -> bool:
    return len(local_batch.micro_batches[0].indices) < local_batch.size


def _against_cutting(path: Key) -> str:
    if path == DRAW:
        return "a random draw serves the whole batch"
    if path[0] == "written":
        return f"{described(path)} is changed"
    decides = path == LOSS or path[:2] in (("state", "add"), ("state", "set"))
    return f"{described(path)} is neither a mean nor a sum over the samples" if decides else ""


class RunnerWithClosure(Runner, ClosureRunner):
    pass


@dataclass
class Hooks:
    """The callback. It also holds the module's attributes and metrics in each checkpoint."""

    steps: Steps
    seed: int
    has_started: bool = False
    last_values: dict[str, float] | None = None  # Once training has ended: those of an epoch that it cut short.

    same_state_on_all_ranks = True

    def start(self) -> None:
        """A resume calls this before it loads the checkpoint, which so undoes what the hooks do to the weights."""
        steps, self.has_started = self.steps, True
        seed_all(key(self.seed, "start"), steps.module.device)
        steps.trainer.loop = "train"
        with steps.state.starting():
            steps.call("on_fit_start")
            steps.call("on_train_start")

    def end(self) -> None:
        """End training before the test, as Lightning does."""
        if self.last_values is not None or not self.has_started:
            return
        steps = self.steps
        steps.trainer.loop = "train"
        versions = {name: own._version for name, own in steps.module.named_parameters()}  # noqa: SLF001 - It counts in-place writes.
        self.last_values = steps.end_epoch("on_train_epoch_end") if steps.batch_idx else {}
        steps.call("on_train_end")
        steps.call("on_fit_end")
        if written := [name for name, own in steps.module.named_parameters() if own._version != versions.get(name)]:  # noqa: SLF001 - It counts in-place writes.
            problem = f"a hook at the end of training wrote to {written[0]}, and model/ has been saved by then."
            raise SettingError("model", f"{problem} Make the change in the last epoch's on_train_epoch_end().")

    def on_start(self, run: RunState) -> None:
        if not self.has_started:
            self.start()

    def on_epoch_start(self, run: RunState) -> None:
        steps = self.steps
        steps.trainer.current_epoch, steps.batch_idx, steps.samples = run.epoch, 0, 1
        steps.call("on_train_epoch_start")
        steps.state.find_parts()

    def after_update(self, run: RunState) -> None:
        if self.steps.step_values:
            run.log(self.steps.step_values)
        self._pass_on_stop(run)

    def after_evaluation(self, run: RunState, split: str, values: Mapping[str, Any]) -> None:
        self.steps.held = None
        self._pass_on_stop(run)

    def after_epoch(self, run: RunState) -> None:
        steps, trainer = self.steps, self.steps.trainer
        run.log(steps.end_epoch("on_train_epoch_end"))
        Schedules(steps, trainer.lr_scheduler_configs).step("epoch", run.epoch + 1, watching=True)
        trainer.current_epoch, steps.batch_idx = run.epoch + 1, 0
        self._pass_on_stop(run)

    def on_end(self, run: RunState) -> None:
        self.end()
        run.log(self.last_values or {})

    def state_dict(self) -> dict[str, Any]:
        return {"module": self.steps.saved()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps.restore(state["module"])

    def _pass_on_stop(self, run: RunState) -> None:
        if self.steps.trainer.should_stop:
            run.request_stop()
