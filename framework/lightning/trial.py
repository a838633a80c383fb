"""Finding out how `training_step` on a batch follows from the same step on the batch's parts."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from framework.contracts import Batch
from framework.data.loading.batches import SampleReader
from framework.data.loading.streams import is_stream, stream_items
from framework.lightning.journal import Key, Record
from framework.lightning.merging import LOSS, Merger, Trial
from framework.lightning.state import is_same
from framework.lightning.steps import Steps
from framework.lightning.target_counts import TargetCounts, divisors_for
from framework.step.transfer import to_device
from framework.utils.process_state import modes_of, restoring_randomness, scratch_buffers, set_modes
from framework.utils.seeding import seed_all

_PARTS = (2, 3, 4)  # Unequal, so that their weights show.
_REPEATS = 5  # A step that draws random numbers is tried this often.


class _WithoutNoise(TorchFunctionMode):
    """Gives every normal draw one value, so that a VAE's noise cannot hide how its loss adds up."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.randn, torch.randn_like, torch.Tensor.normal_):
            result.detach().fill_(0.5)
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

    def _at(self, epoch: int, update: int) -> tuple[Merger, list[Key]]:
        self._position = {"current_epoch": epoch, "global_step": update}
        try:
            return self._learn(in_evaluation_mode=True)  # So that neither dropout nor BatchNorm hides the answer.
        except Exception:  # A detector, for one, gives its loss only in training mode.
            return self._learn(in_evaluation_mode=False)

    def _learn(self, in_evaluation_mode: bool) -> tuple[Merger, list[Key]]:
        merger = Merger()
        with self._leaving_no_trace(in_evaluation_mode):
            before = self._writes()
            trials = [self._trial(merger, seed) for seed in range(2)]
            written = [name for name, count in self._writes().items() if count != before.get(name, count)]
            if not is_same(trials[0][0].events[LOSS], trials[1][0].events[LOSS]):
                trials += [self._trial(merger, seed) for seed in range(2, _REPEATS)]
        unexplained = merger.learn(trials, 2e-5 if self._device.type == "cpu" else 2e-3)  # A GPU may use TF32.
        return merger, unexplained + [("state", "set", ("", name)) for name in written]

    def _writes(self) -> dict[str, tuple[int, ...]]:
        """What moves when a step changes something that no record holds, and so would change it once for each part."""
        module, trainer = self._steps.module, self._steps.trainer
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers(recurse=False))}
        found = {name: (own._version, own.data_ptr()) for name, own in tensors.items()}  # noqa: SLF001 - It counts in-place writes.
        steps = tuple(getattr(config.scheduler, "last_epoch", 0) for config in trainer.lr_scheduler_configs)
        return {**found, "lr_schedulers()": steps}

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
        with _WithoutNoise():
            return self._steps.train_on(batch, span.stop - span.start, counts, is_part=True)[1]

    def _batch(self, items: list[int]) -> Batch:
        if self._reader.whole_batches:
            with restoring_randomness():
                return self._reader.read_batch(items, 0, items)
        return self._reader.join(copy.deepcopy(items))  # A collate_fn may write to its items.

    @contextmanager
    def _leaving_no_trace(self, in_evaluation_mode: bool) -> Iterator[None]:
        steps, trainer, module = self._steps, self._steps.trainer, self._steps.module
        with ExitStack() as undo:
            changes = [(steps, "batch_idx", 1), *((trainer, name, value) for name, value in self._position.items())]
            for owner, name, value in (*changes, (trainer, "should_stop", False), (trainer.logger, "writes", False)):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            # A step may thaw layers or set a rate once it has reached a position.
            for parameter in module.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
                undo.callback(group.update, dict(group))
            undo.callback(set_modes, modes_of(module))
            for layer in module.modules():
                if layer is not module and (in_evaluation_mode or hasattr(layer, "track_running_stats")):
                    layer.training = False
            undo.enter_context(restoring_randomness())
            undo.enter_context(scratch_buffers(module))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(torch.set_grad_enabled(not in_evaluation_mode))
            yield
