"""An update that is recorded once for each shape of batch, and then replayed.

Each micro-batch is a graph of its own, since the generator is seeded before each. The optimizer step is one more.
The warm-up is the first updates themselves, run eagerly, so no extra step ever touches the weights.
"""

import functools
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from framework.contracts import Batch
from framework.data.loading.batches import MicroBatch
from framework.step.cuda_graphs.checks import Unfaithful, compare, on_host, refusing_hidden_changes, restoring
from framework.step.cuda_graphs.inputs import FixedInputs, copied, shape_of
from framework.step.cuda_graphs.rates import TensorRates, is_recordable
from framework.step.cuda_graphs.recorder import Recorder, Replay
from framework.step.runner import BeforeStep, StepRunner
from framework.step.train_module import Scales, Sums
from framework.step.transfer import map_leaves, tensors_in
from framework.utils.console import EVERY_RANK, FILE_ONLY, log

EAGER_UPDATES = 2  # Of a shape, before it is recorded. They also create the optimizer's state.
CHECKED_REPLAYS = 2  # The second has other inputs than the recording had.
MAX_SHAPES = 8  # Each keeps a set of gradients.
_MAX_COUNTED_SHAPES = 1000


@dataclass
class _Recording:
    inputs: FixedInputs
    passes: list[Replay] = field(default_factory=list)
    sums: list[Sums] = field(default_factory=list)
    gradients: list[Tensor | None] = field(default_factory=list)
    replays: int = 0
    step: Replay | None = None
    step_needs: object = None
    step_replays: int = 0


class GraphRunner(StepRunner):
    def __init__(self, recorder: Recorder, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorder = recorder
        self._modules, self._parameters = list(self.train_module.modules()), list(self.train_module.parameters())
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._replayed: _Recording | None = None  # The one that made the gradients in hand.
        self._gave_up = False
        optimizer, scaler = self.optimizers.first, self.optimizers.scaler
        self._rates = (
            TensorRates(optimizer, self._device) if is_recordable(optimizer) and not scaler.is_enabled() else None
        )
        # Some GPU kernels add in no fixed order, so even two eager passes differ.
        self._tolerance = 1e-4 if self._settings.deterministic else 2e-2

    def close(self) -> None:
        self._recordings, self._replayed, self._rates = {}, None, None

    def _scales(self, names: Collection[str], counts: list[dict[str, Any]], samples: int) -> Scales:
        """Tensors in eager updates too: a resume runs eagerly what was a replay, and must round alike."""
        return {
            name: scale if isinstance(scale, Tensor) else torch.full((), scale, device=self._device)
            for name, scale in super()._scales(names, counts, samples).items()
        }

    def _accumulate(
        self, update: int, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> list[Sums]:
        self._replayed = None
        if not self._gave_up and not any(micro_batch.filler for micro_batch in micro_batches):
            try:
                if recording := self._recording_for(micro_batches, batches, scales):
                    if recording.replays < CHECKED_REPLAYS:
                        self._check_passes(recording, update, micro_batches, batches, scales)
                    recording.inputs.fill(batches, scales)
                    sums = self._replay_passes(recording, update, micro_batches)
                    recording.replays, self._replayed = recording.replays + 1, recording
                    return sums
            except Exception as error:  # If the fault is not the graph's, eager code raises it again.
                self._give_up(error)
        return super()._accumulate(update, micro_batches, batches, scales)

    def _recording_for(
        self, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> _Recording | None:
        # A callback may freeze a layer, or put other memory behind a parameter.
        modes = tuple(module.training for module in self._modules)
        parameters = tuple((parameter.requires_grad, parameter.data_ptr()) for parameter in self._parameters)
        sizes = tuple(len(micro_batch.indices) for micro_batch in micro_batches)
        shape = shape_of(batches), sizes, modes, parameters
        recording = self._recordings.get(shape)
        if recording is None and len(self._recordings) < MAX_SHAPES:
            if len(self._seen) > _MAX_COUNTED_SHAPES:
                self._seen.clear()
            self._seen[hash(shape)] += 1
            if self._seen[hash(shape)] > EAGER_UPDATES:
                recording = self._recordings[shape] = _Recording(FixedInputs(batches, scales))
        return recording

    def _check_passes(
        self, recording: _Recording, update: int, micro_batches: list[MicroBatch], batches: list[Batch], scales: Scales
    ) -> None:
        """Run the update's passes both ways, recording them if need be, and leave no trace of either."""
        buffers = list(self.train_module.buffers())
        with restoring(buffers) as start:
            self.optimizers.clear_gradients()
            sums = []
            # Copies, since a model may write to its batch.
            for micro_batch, batch in zip(micro_batches, map_leaves(batches, copied), strict=True):
                self._seed_pass(update, micro_batch)
                with refusing_hidden_changes(self.train_module, self._device), self._recorder.rehearsing():
                    sums.append(self._pass(batch, len(micro_batch.indices), scales))
            eager = on_host(tensors_in(sums)), on_host(self._gradients()), on_host(buffers)
        with restoring(buffers):
            if not recording.passes:
                self._record_passes(recording, micro_batches)
            recording.inputs.fill(batches, scales)
            compare(
                "losses", tensors_in(self._replay_passes(recording, update, micro_batches)), eager[0], self._tolerance
            )
            compare("gradients", [item for item in recording.gradients if item is not None], eager[1], self._tolerance)
            compare("buffers", buffers, eager[2], self._tolerance, start)

    def _record_passes(self, recording: _Recording, micro_batches: list[MicroBatch]) -> None:
        def run(batch: Batch, micro_batch: MicroBatch) -> None:
            recording.sums.append(
                self._pass(map_leaves(batch, lambda leaf: leaf), len(micro_batch.indices), recording.inputs.scales)
            )

        self.optimizers.clear_gradients()  # The first graph then writes them, and nothing has to zero them.
        recording.passes = [
            self._recorder.record(functools.partial(run, *pair))
            for pair in zip(recording.inputs.batches, micro_batches, strict=True)
        ]
        recording.gradients = self._gradients()
        log.info(f"Recorded a CUDA graph for batch shape {len(self._recordings)}.", extra=FILE_ONLY)

    def _replay_passes(self, recording: _Recording, update: int, micro_batches: list[MicroBatch]) -> list[Sums]:
        for micro_batch, replay in zip(micro_batches, recording.passes, strict=True):
            self._seed_pass(update, micro_batch)
            replay()
        for parameter, gradient in zip(self._parameters, recording.gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return [{name: value.clone() for name, value in sums.items()} for sums in recording.sums]

    def _apply(self, name: str, before_step: BeforeStep) -> None:
        rates, recording = self._rates, self._replayed
        if rates is None or before_step:
            super()._apply(name, before_step)
            return
        rates.refresh()
        if recording and self._step_is_ready(name, recording, rates):
            assert recording.step
            recording.step()
            return
        with rates.in_place():
            super()._apply(name, None)

    def _step_is_ready(self, name: str, recording: _Recording, rates: TensorRates) -> bool:
        # With several ranks, the parameters that have a gradient depend on the others' micro-batches too.
        needs = rates.frozen_settings(), [item if item is None else item.data_ptr() for item in self._gradients()]
        if recording.step is not None and needs != recording.step_needs:
            return False
        if recording.step_replays < CHECKED_REPLAYS:
            state = self.optimizers.first.state
            if any(parameter.grad is not None and parameter not in state for parameter in self._parameters) and state:
                return False  # This eager step creates that state, outside the graphs' memory.
            try:
                self._check_step(name, recording, rates)
            except Exception as error:
                self._give_up(error)
                return False
            recording.step_needs = needs
        recording.step_replays += 1
        return True

    def _check_step(self, name: str, recording: _Recording, rates: TensorRates) -> None:
        step = functools.partial(super()._apply, name, None)
        touched = [
            *self._parameters,
            *tensors_in([self._gradients(), list(self.optimizers.first.state.values())]),
        ]
        with restoring(touched) as before:
            with rates.in_place(), self._recorder.rehearsing():
                step()
            eager = on_host(self._parameters)
        with restoring(touched):
            if recording.step is None:
                with rates.in_place(recording=True):
                    recording.step = self._recorder.record(step)
            recording.step()
            compare("weights", [p.detach() for p in self._parameters], eager, self._tolerance, before[: len(eager)])

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def _give_up(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, Unfaithful) else f"{type(error).__name__}: {error}".splitlines()[0]
        rank = self.backend.world.coordinator.rank
        log.warning(
            f"{f'Rank {rank} goes' if rank else 'Going'} on without CUDA graphs: {reason.rstrip('.')}.",
            extra=EVERY_RANK if rank == 0 else FILE_ONLY,
        )
        self._gave_up, self._recordings = True, {}
        # After a failed capture, older torch believes that it goes on, and frees no block that two streams have used.
        self._transfer.overlaps = False
