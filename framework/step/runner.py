"""One update: forward and backward over this rank's micro-batches, then the optimizers."""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.contracts import Batch
from framework.data.loading.batches import LocalBatch, MicroBatch
from framework.distributed.across_ranks import masked
from framework.distributed.backends.base import Backend
from framework.distributed.fixed_order import fixed_order
from framework.optim.optimizers import Optimizers
from framework.step.cuda_graphs.graphs import Graphs
from framework.step.cuda_graphs.hint import GraphHint
from framework.step.cuda_graphs.passes import Pass
from framework.step.loss_log import MicroBatchLoss
from framework.step.loss_tally import LossTally
from framework.step.ordered_passes import OrderedPasses
from framework.step.rollouts import RolledOut, Rollouts
from framework.step.running_statistics import RunningStatistics
from framework.step.train_module import Scales, Sums, TrainModule
from framework.step.transfer import Transfer
from framework.step.two_passes import after_first_pass, pair_losses
from framework.utils.determinism import AttentionInOrder
from framework.utils.devices import send
from framework.utils.process_state import scratch_buffers
from framework.utils.seeding import key, seed_all

BeforeStep = Callable[[str], None] | None  # It gets the optimizer's name.


class StepRunner:
    """Nothing here reads a value from the device, so the host never waits for the update in hand."""

    def __init__(
        self,
        train_module: TrainModule,
        wrapped: nn.Module,
        optimizers: Optimizers,
        backend: Backend,
        settings: Training,
    ) -> None:
        self.train_module, self._wrapped, self.optimizers = train_module, wrapped, optimizers
        self.backend, self._settings, self._device = backend, settings, backend.world.device
        self._transfer = Transfer(self._device)
        self._statistics = RunningStatistics(train_module, backend, settings)
        self.order = order = fixed_order(settings, backend)
        self._ordered = OrderedPasses(train_module, order, self._statistics.layers) if order else None
        self._phase = "default"
        self._attention = AttentionInOrder(self._device, settings.deterministic, settings.compile == "layers")
        self.graphs: Graphs | None = None
        self.hint: GraphHint | None = None
        self.tally: LossTally | None = None
        self.rollouts: Rollouts | None = None
        self.rolled_out: RolledOut | None = None  # That of the latest update.
        self.gradient_norms: dict[str, Any] | None = None  # An update fills it, if it is given a dict.
        self.on_step: Callable[[], None] = lambda: None  # Called before an optimizer changes anything.
        self._known_scales: tuple[object, Scales] = None, {}
        self._key: tuple[int, ...] = ()  # What a later call of one update appends to its random keys.

    def run(self, update: int, local_batch: LocalBatch, before_step: BeforeStep) -> list[MicroBatchLoss]:
        batches, losses = self.batches_of(update, local_batch), []
        for step in range(self.rolled_out.steps if self.rolled_out else 1):
            losses += self.backward(update, local_batch, batches, self.train_module.loss_weights, index=step)
            if self.hint:
                self.hint.after_passes()
            for index, name in enumerate(self.optimizers.named, step * len(self.optimizers.named)):
                self.apply(update, name, before_step, index)
            if self.hint:
                self.hint.after_step()
            self.optimizers.update_scale()
        return losses

    def batches_of(self, update: int, local_batch: LocalBatch) -> list[Batch]:
        """Return what this update's passes get, on the device."""
        if self.rollouts is None:
            return self._transfer(local_batch.micro_batches)
        self.optimizers.clear_gradients()  # Generating needs their room.
        self.rolled_out = self.rollouts.run(update, local_batch.micro_batches)
        return self.rolled_out.batches

    def backward(
        self,
        update: int,
        local_batch: LocalBatch,
        batches: list[Batch],
        names: Collection[str],
        phase: str = "default",
        index: int = 0,
    ) -> list[MicroBatchLoss]:
        """Leave every rank with the gradients of the named losses over the whole batch."""
        self._phase, self._key = phase, (index,) if index else ()
        samples = len(local_batch.micro_batches[0].indices)
        self.backend.check_model(lambda: self.train_module(batches[0], self._device.type, samples, scored=False))
        real = [item for item in local_batch.micro_batches if not item.filler]  # Fillers come last.
        counts = [
            self.train_module.counts(batch, len(item.indices), local_batch.size, names)
            for item, batch in zip(real, batches, strict=False)
        ]
        scales, micro_batches = self._scales(names, counts, local_batch.size), local_batch.micro_batches
        with self._first_pass(update, micro_batches, batches, scales), ExitStack() as stack:
            after_pass = [stack.enter_context(self._statistics.in_order(len(micro_batches)))]
            if self._ordered:
                after_pass.append(stack.enter_context(self._ordered.summing(phase)))
            sums = self._accumulate(update, micro_batches, batches, scales, after_pass)
        if self.rolled_out:
            sums = [own | logged for own, logged in zip(sums, self.rolled_out.logged, strict=True)]
        if self.tally:
            self.tally.finish_backward(sums, counts)
        elif not self.order:
            self.backend.finish_backward()
        return [
            MicroBatchLoss(update, item.number, item.unread_ids, *totals)
            for item, *totals in zip(real, sums, counts, strict=False)
        ]

    def apply(self, update: int, name: str, before_step: BeforeStep, index: int) -> None:
        self._measure_gradients(name)
        self.on_step()
        # What callbacks and optimizers draw is the same on every rank.
        seed_all(key(self._settings.seed, "step", update, *((index,) if index else ())), self._device)
        self.backend.step(functools.partial(self._apply, name, before_step))

    def finish(self) -> None:
        """The trainer calls this after the last update of a run that finishes."""

    def close(self) -> None:
        """Let go of what is held on the device."""
        self._statistics.close()
        if self.graphs:
            self.graphs.close()
        self.graphs = self._ordered = self.rolled_out = None

    def _measure_gradients(self, name: str) -> None:
        """Measure the norm before clipping, and outside any graph, so that other updates do not pay for it."""
        if self.gradient_norms is not None and self.backend.exposes_gradients:
            self.gradient_norms |= self.optimizers.gradient_norms(name)

    def _first_pass(
        self, update: int, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> AbstractContextManager[None]:
        if not (losses := pair_losses(self.train_module, micro_batches, scales, self.order)):
            return nullcontext()

        def run(turn: int) -> None:
            self._seed_pass(update, micro_batches[turn])
            self.train_module(batches[turn], self._device.type, len(micro_batches[turn].indices), scales, self._phase)

        return after_first_pass(self.train_module, losses, micro_batches, run, self.order)

    def _accumulate(
        self,
        update: int,
        micro_batches: list[MicroBatch],
        batches: list[Batch],
        scales: Scales,
        after_pass: Sequence[Callable[[MicroBatch], None]],
    ) -> list[Sums]:
        replays = self._replays(update, micro_batches, batches, scales)
        self.optimizers.clear_gradients()
        sums = []
        for turn, (micro_batch, batch, replay) in enumerate(zip(micro_batches, batches, replays, strict=True)):
            self._seed_pass(update, micro_batch)
            with ExitStack() as stack:
                if turn < len(batches) - 1:
                    stack.enter_context(self.backend.accumulating())
                if micro_batch.filler:
                    stack.enter_context(scratch_buffers(self.train_module))
                    stack.enter_context(masked(self.train_module))
                own_scales = dict.fromkeys(scales, 0.0) if micro_batch.filler else scales
                sums.append(replay() if replay else self._pass(batch, len(micro_batch.indices), own_scales))
            for call in after_pass:
                call(micro_batch)
        return sums

    def _replays(
        self, update: int, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> Sequence[Callable[[], Sums] | None]:
        """Return, for each micro-batch, the graph that stands in for its pass, or None."""
        if self.graphs is None:
            return [None] * len(batches)

        def described(micro_batch: MicroBatch, batch: Batch) -> Pass:
            samples, seed = len(micro_batch.indices), functools.partial(self._seed_pass, update, micro_batch)
            return Pass(batch, scales, (samples, self._phase), seed, lambda own, its: self._pass(own, samples, its))

        pairs = zip(micro_batches, batches, strict=True)
        replays = self.graphs.replays_for([None if own.filler else described(own, batch) for own, batch in pairs])
        # After a failed capture, older torch believes that it goes on, and frees no block that two streams have used.
        self._transfer.overlaps = not self.graphs.gave_up
        return replays

    def _seed_pass(self, update: int, micro_batch: MicroBatch) -> None:
        seed_all(key(self._settings.seed, "forward", update, micro_batch.number, *self._key), self._device)

    def _pass(self, batch: Batch, samples: int, scales: Scales) -> Sums:
        sums: Sums
        loss, sums = self._wrapped(batch, self._device.type, samples, scales, self._phase)
        with self._attention.backward_of(loss):
            self.backend.backward(self.optimizers.scaler.scale(loss))
        return sums

    def _apply(self, name: str, before_step: BeforeStep) -> None:
        step = functools.partial(self.optimizers.step, name, before_step)
        if self.graphs and not before_step:
            self.graphs.step(name, step)
        else:
            step()

    def _scales(self, names: Collection[str], counts: list[dict[str, Any]], samples: int) -> Scales:
        """A lone rank whose counts are plain numbers keeps its scales. With a tiny model, the saving shows."""
        if self.backend.world.size > 1 or not all(type(count) is int for own in counts for count in own.values()):
            return self._new_scales(names, counts, samples)
        given = (list(names), counts, samples, list(self.train_module.loss_weights.values()))
        if self._known_scales[0] != given:
            self._known_scales = given, self._new_scales(names, counts, samples)
        return self._known_scales[1]

    def _new_scales(self, names: Collection[str], counts: list[dict[str, Any]], samples: int) -> Scales:
        weights, undivided = self.train_module.loss_weights, self.train_module.undivided
        scales: dict[str, Tensor | float] = {
            name: weights[name] / (1 if name in undivided else samples) for name in names
        }
        if self.graphs:  # Tensors in eager updates too: a resume runs eagerly what was a replay, and must round alike.
            scales = {name: torch.full((), float(scale), device=self._device) for name, scale in scales.items()}
        if not (counted := [name for name in self.train_module.counted if name in scales]):
            return scales
        if self.order:  # Counts need not be whole numbers, as under class weights.
            rows = [torch.stack([self._total([own[name]]) for name in counted]) for own in counts]
            totals = self.order.table(rows, torch.empty(len(counted), dtype=torch.float32, device=self._device)).sum(0)
        else:
            totals = torch.stack([self._total([own[name] for own in counts]) for name in counted])
            self.backend.all_reduce(totals)
        inverses = totals.reciprocal_().nan_to_num_(posinf=0)  # With every target masked, there is nothing to learn.
        for name, inverse in zip(counted, inverses.unbind(), strict=True):
            if getattr(self.train_module.losses[name], "learns_without_targets", False):
                inverse = inverse.where(inverse > 0, 1.0)
            scales[name] = inverse if weights[name] == 1 else inverse * weights[name]
        return scales

    def _total(self, counts: list[Any]) -> Tensor:
        total = sum(counts[1:], counts[0]) if counts else 0
        if isinstance(total, Tensor):
            return send(total.float(), self._device).reshape(()) if total.is_cpu else total.float().reshape(())
        return torch.full((), float(total), dtype=torch.float32, device=self._device)
