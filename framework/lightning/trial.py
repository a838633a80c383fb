"""Finding out how `training_step` on a batch follows from the same step on the batch's parts."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from framework.contracts import Batch
from framework.data.loading.batches import SampleReader
from framework.data.loading.streams import is_stream, stream_items
from framework.lightning.journal import Key, Record
from framework.lightning.merging import LOSS, Merger, Trial
from framework.lightning.steps import Steps
from framework.lightning.target_counts import TargetCounts, divisors_for
from framework.lightning.writes import changed_buffers, undoing_writes
from framework.step.transfer import to_device
from framework.training.attributes import holders_of, is_same, restoring
from framework.utils.process_state import modes_of, restoring_randomness, scratch_buffers, set_modes
from framework.utils.seeding import seed_all

_PARTS = (2, 3, 4)  # Unequal, so that their weights show.
_REPEATS = 5  # A step that draws random numbers is tried this often.
DRAW: Key = ("random draw",)  # One for the whole batch, as in mixup. Each part would make its own.


class _WithoutNoise(TorchFunctionMode):
    """Gives every normal draw one value, so that a VAE's noise cannot hide how its loss adds up."""

    draws_for_batch = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.randn, torch.randn_like, torch.Tensor.normal_):
            result.detach().fill_(0.5)
        name = getattr(func, "__name__", "")
        is_single = name in ("rand", "randint", "uniform_", "bernoulli", "multinomial") and result.numel() == 1
        self.draws_for_batch |= is_single or name in ("randperm", "_sample_dirichlet")
        return result


class PartsTrial:
    def __init__(self, steps: Steps, reader: SampleReader, batch_size: int) -> None:
        self._steps, self._reader, self._device = steps, reader, steps.module.device
        dataset, count = reader.dataset, min(sum(_PARTS), batch_size)
        if is_stream(dataset):
            self._items = list(islice(stream_items(reader, dataset, 0, 0), count))
        else:
            indices = list(range(0, len(dataset), max(1, len(dataset) // count)))[:count]
            self._items = indices if reader.whole_batches else [reader.read(index, 0, index) for index in indices]
        count = len(self._items)
        self._sizes = _PARTS if count == sum(_PARTS) else (count // 2, count - count // 2)

    def again(self) -> tuple[Merger, list[Key]]:
        """As `run`, at the position that training has reached."""
        trainer = self._steps.trainer
        return self._at(trainer.current_epoch, trainer.global_step, self._steps.batch_idx)

    def run(self, looks_ahead: bool) -> tuple[Merger, list[Key]]:
        """Return how to join the parts, and what cannot be joined exactly. A loss may gain a term after a warm-up."""
        merger, unexplained = self._at(1, 1)  # A position of 0 would not show whether it adds up over the parts.
        if looks_ahead:
            with suppress(Exception):  # The end may be unknown, or the step may need what a hook has yet to make.
                last = int(self._steps.trainer.estimated_stepping_batches) - 1
                late, more = self._at(int(last // self._steps.trainer.num_training_batches), last)
                merger = Merger(late.ways | merger.ways, late.counts_targets or merger.counts_targets)
                unexplained += more
        return merger, unexplained

    def _at(self, epoch: int, update: int, batch_idx: int = 1) -> tuple[Merger, list[Key]]:
        self._batch_idx = batch_idx
        self._position = {"current_epoch": epoch, "global_step": update}
        try:
            return self._learn(in_evaluation_mode=True)  # So that neither dropout nor BatchNorm hides the answer.
        except Exception:  # A detector, for one, gives its loss only in training mode.
            return self._learn(in_evaluation_mode=False)

    def _learn(self, in_evaluation_mode: bool) -> tuple[Merger, list[Key]]:
        merger, self._draws_for_batch = Merger(), False
        with self._leaving_no_trace(in_evaluation_mode):
            trials = [self._trial(merger, seed) for seed in range(2)]
            if not is_same(trials[0][0].events[LOSS], trials[1][0].events[LOSS]):
                trials += [self._trial(merger, seed) for seed in range(2, _REPEATS)]
        unexplained = merger.learn(trials, 2e-5 if self._device.type == "cpu" else 2e-3)  # A GPU may use TF32.
        unexplained += [DRAW] if self._draws_for_batch else []
        return merger, unexplained + [("written", name) for name in self._writes()]

    def _writes(self) -> list[str]:
        """What a step in training mode changes outside its record, and so would change once for each part."""
        module, count = self._steps.module, len(self._items)
        schedulers = [config.scheduler for config in self._steps.trainer.lr_scheduler_configs]
        buffers, positions = dict(module.named_buffers()), [getattr(own, "last_epoch", 0) for own in schedulers]
        with self._leaving_no_trace(in_evaluation_mode=False) as weights:
            self._record(slice(0, count), 0, TargetCounts(count))
            written = changed_buffers(module, buffers)
            if positions != [getattr(own, "last_epoch", 0) for own in schedulers]:
                written.append("lr_schedulers()")
        return weights + written

    def _trial(self, merger: Merger, seed: int) -> Trial:
        total, ends = len(self._items), list(accumulate(self._sizes))
        spans = [slice(end - size, end) for size, end in zip(self._sizes, ends, strict=True)]
        whole = self._record(slice(0, total), seed, counts := TargetCounts(total))
        merger.counts_targets |= not counts.is_by_sample
        counters = [TargetCounts(size) for size in self._sizes]
        parts = [self._record(span, seed, counter) for span, counter in zip(spans, counters, strict=True)]
        if merger.counts_targets:
            found = [counter.counts for counter in counters]
            counters = [TargetCounts(size, divisors_for(found, size / total)) for size in self._sizes]
            parts = [self._record(span, seed, counter) for span, counter in zip(spans, counters, strict=True)]
        return whole, parts

    def _record(self, span: slice, seed: int, counts: TargetCounts) -> Record:
        seed_all(seed * 100 + span.start, self._device)
        batch = to_device(self._batch(self._items[span]), self._device)
        before = random.getstate(), np.random.get_state()
        with _WithoutNoise() as noise:
            record = self._steps.train_on(batch, span.stop - span.start, counts, is_part=True)[1]
        has_drawn = before[0] != random.getstate() or not is_same(before[1], np.random.get_state())
        self._draws_for_batch |= has_drawn or (noise.draws_for_batch and record.samples > 1)
        return record

    def _batch(self, items: list[int]) -> Batch:
        if self._reader.whole_batches:
            with restoring_randomness():
                return self._reader.read_batch(items, 0, items)
        return self._reader.join(copy.deepcopy(items))  # A collate_fn may write to its items.

    @contextmanager
    def _leaving_no_trace(self, in_evaluation_mode: bool) -> Iterator[list[str]]:
        steps, trainer, module = self._steps, self._steps.trainer, self._steps.module
        with ExitStack() as undo:
            changes = [(steps, "batch_idx", self._batch_idx), *((trainer, *item) for item in self._position.items())]
            for owner, name, value in (*changes, (trainer, "should_stop", False), (trainer.logger, "writes", False)):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            # A step may thaw layers or set a rate once it has reached a position.
            for parameter in module.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
                undo.callback(group.update, dict(group))
            for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
                undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
            undo.enter_context(restoring(holders_of(module.modules())))
            undo.callback(set_modes, modes_of(module))
            for layer in module.modules():
                if layer is not module and (in_evaluation_mode or hasattr(layer, "track_running_stats")):
                    layer.training = False
            undo.enter_context(restoring_randomness())
            undo.enter_context(scratch_buffers(module))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(torch.set_grad_enabled(not in_evaluation_mode))
            yield undo.enter_context(undoing_writes(module))


def switches(steps: Steps) -> set[tuple[Any, ...]]:
    """The epoch, and the rough size of each number of the module, by which a hook may have switched a term on."""
    layers = {name: own for name, own in steps.module.named_modules() if name not in steps.state.metrics}
    found: set[tuple[Any, ...]] = {("epoch", steps.trainer.current_epoch)}
    for name, holder in ({name: vars(own) for name, own in layers.items()} | steps.state.holders).items():
        for key, value in holder.items():
            number = value.item() if type(value) is torch.Tensor and not value.dim() else value
            if isinstance(number, int | float | np.floating):
                found.add((name, key, math.frexp(number)[1] // 3 if number else None))
    return found
