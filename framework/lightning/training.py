"""A module's training hooks, in Lightning's order: a runner for those of a batch, and a callback for the others."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from framework.contracts import RunState
from framework.data.loading.batches import LocalBatch, MicroBatch, SampleReader
from framework.errors import LockstepError, SettingError, abridge
from framework.lightning.classes import defines
from framework.lightning.journal import Key
from framework.lightning.merging import LOSS, Merger
from framework.lightning.optimizers import ConfiguredOptimizer, Schedules
from framework.lightning.steps import BATCH, OUTPUT, PART, Part, Steps, described, of_all_ranks
from framework.lightning.target_counts import TargetCounts, divisors_for
from framework.lightning.trial import PartsTrial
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

        def commit() -> None:
            if steps.records:
                records, steps.records = steps.records, {}
                events.update(steps.commit(of_all_ranks(self.backend, records)))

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
        if len(local_batch.micro_batches[0].indices) < size:
            if steps.merger is None:
                self._learn_to_merge(len(local_batch.micro_batches[0].indices))
            if steps.merger.counts_targets:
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

    def _learn_to_merge(self, samples: int) -> None:
        steps, size, ranks = self.train_module.rule, self._settings.batch_size, self.backend.world.dp_size
        remedy = (
            f"To give each step {size} samples, as each of Lightning's processes has, set "
            f"training.micro_batch_size={size} training.batch_size={size * ranks}. To train on the mean loss of "
            f"smaller parts, set training.micro_batch_size={samples}."
        )
        try:
            merger, unexplained = PartsTrial(steps, self.reader, size).run(looks_ahead=not self.accepts_parts)
        except Exception as error:
            if isinstance(error, LockstepError) or is_out_of_memory(error):
                raise
            if not self.accepts_parts:
                problem = f"training_step() fails on a part of a batch: {type(error).__name__}: {error!s:.200}"
                raise SettingError("training.micro_batch_size", f"{problem}\n{remedy}") from error
            merger, unexplained = Merger(), []
        merger, unexplained = self.backend.share((merger, unexplained), 0)
        deciding = [path for path in unexplained if path == LOSS or path[:2] in (("state", "add"), ("state", "set"))]
        if deciding and not self.accepts_parts:
            problem = f"in training_step(), {described(deciding[0])} is neither a mean nor a sum over the samples"
            raise SettingError(
                "training.micro_batch_size", f"{problem}, so a batch cannot be cut into parts.\n{remedy}"
            )
        merger.ways |= dict.fromkeys(unexplained, "mean")
        if names := sorted({described(path) for path in unexplained}):
            log.info(f"A batch is cut into parts, and the mean over its parts is taken of {abridge(names)}.")
        steps.merger = merger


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
