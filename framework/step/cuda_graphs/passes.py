"""The forward and backward pass of a micro-batch, as one graph for each shape.

A graph holds one micro-batch, since the generator is seeded before each, and an update may mix shapes. A shape's first
passes run eagerly, and are its warm-up.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from framework.contracts import Batch
from framework.step.cuda_graphs.checks import ReplayMismatch, compare, copies_of, refusing_hidden_changes, restoring
from framework.step.cuda_graphs.inputs import FixedInputs, copied, shape_of
from framework.step.logged import is_logged
from framework.step.train_module import Scales, Sums, TrainModule
from framework.step.transfer import map_leaves, tensors_in
from framework.utils.console import FILE_ONLY, log
from framework.utils.recorder import Recorder, Replay

EAGER_PASSES = 2  # A shape runs eagerly this often before it is recorded.
CHECKED_REPLAYS = 2  # The second has other inputs than the recording had.
MAX_SHAPES = 64
_MAX_COUNTED_SHAPES = 1000


class SharedGradients:
    """One set of gradients for all graphs, so that another shape of batch costs no more memory.

    Each graph adds to these tensors, and so does an eager pass that follows it in an update.
    """

    def __init__(self) -> None:
        self._tensors: dict[Tensor, Tensor] = {}

    def attach(self, parameters: Sequence[Tensor]) -> None:
        """Make them these parameters' gradients, with what the update has summed so far. The others keep None."""
        cleared = []
        for parameter in parameters:
            if (shared := self._tensors.get(parameter)) is None:
                shared = self._tensors[parameter] = torch.empty_like(parameter)
            if (summed := parameter.grad) is shared:
                continue
            if summed is None:
                cleared.append(shared)
            else:
                shared.copy_(summed)
            parameter.grad = shared
        if cleared:
            torch._foreach_zero_(cleared)


@dataclass(frozen=True)
class Pass:
    batch: Batch
    scales: Scales
    kind: Hashable  # All else that decides what Python does in it, such as a rule's phase.
    seed: Callable[[], None]
    run: Callable[[Batch, Scales], Sums]


@dataclass
class _Recording:
    inputs: FixedInputs
    parameters: list[Tensor]  # These get a gradient.
    replay: Replay
    sums: Sums = field(default_factory=dict)
    checks: int = 0


class PassGraphs:
    def __init__(self, recorder: Recorder, train_module: TrainModule, device: torch.device, tolerance: float) -> None:
        self._recorder, self._root, self._device, self._tolerance = recorder, train_module, device, tolerance
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: Counter[int] = Counter()
        self._gradients = SharedGradients()
        self._is_full = False

    def replay_for(self, work: Pass) -> Callable[[], Sums] | None:
        """Return None while the shape runs eagerly. Call it before the passes, since a check overwrites gradients."""
        shape = shape_of([work.batch, work.scales]), work.kind
        if (recording := self._recordings.get(shape)) is None and not self._is_due(shape):
            return None
        if recording is None or recording.checks < CHECKED_REPLAYS:
            recording = self._recordings[shape] = self._checked(recording, work)
        return lambda: self._replay(recording, work)

    def _is_due(self, shape: Hashable) -> bool:
        if self._is_full or len(self._recordings) >= MAX_SHAPES:
            return False
        if len(self._seen) > _MAX_COUNTED_SHAPES:
            self._seen.clear()
        self._seen[hash(shape)] += 1
        if self._seen[hash(shape)] <= EAGER_PASSES:
            return False
        self._is_full = not self._recorder.has_room()
        if self._is_full and not self._recordings:
            raise ReplayMismatch("the GPU has too little memory left for them")
        return not self._is_full

    def _checked(self, recording: _Recording | None, work: Pass) -> _Recording:
        """Run the pass both ways, recording it if need be, and leave no trace of either."""
        buffers = list(self._root.buffers())
        with restoring(buffers) as start:
            sums = self._rehearse(work, map_leaves(work.batch, copied))  # A copy, since a model may write to its batch.
            gradients = {own: own.grad for own in self._root.parameters() if own.grad is not None}
            changed_buffers = copies_of(buffers)
        with restoring(buffers):
            self._root.zero_grad()
            recording = recording or self._record(work, list(gradients), buffers)
            self._root.zero_grad()
            work.seed()
            self._compare_sums(self._replay(recording, work), sums)
            replayed = [own.grad for own in self._root.parameters() if own.grad is not None]
            compare("gradients", replayed, list(gradients.values()), self._tolerance)
            compare("buffers", buffers, changed_buffers, self._tolerance, start)
        recording.checks += 1
        return recording

    def _compare_sums(self, replayed: Sums, eager: Sums) -> None:
        """Logged values are compared apart, since a large one would hide a difference in the losses."""
        for what, logged in (("losses", False), ("logged values", True)):
            ours, theirs = ([own[key] for key in own if is_logged(key) == logged] for own in (replayed, eager))
            compare(what, tensors_in(ours), tensors_in(theirs), self._tolerance)
        numbers = [{key: own[key] for key in own if not torch.is_tensor(own[key])} for own in (replayed, eager)]
        if numbers[0] != numbers[1]:
            raise ReplayMismatch('output["log"] has a Python number that changes, which a graph would freeze')

    def _rehearse(self, work: Pass, batch: Batch) -> Sums:
        self._root.zero_grad()
        work.seed()
        with refusing_hidden_changes(self._root, self._device), self._recorder.rehearsing():
            return work.run(batch, work.scales)

    def _record(self, work: Pass, parameters: list[Tensor], buffers: list[Tensor]) -> _Recording:
        inputs, sums = FixedInputs(work.batch, work.scales), dict[str, Tensor]()
        if self._root.is_compiled_whole:
            # This batch lacks the lists of the real one. If that makes torch compile again, it must not be recording.
            with restoring(buffers):
                self._rehearse(work, inputs.batch)
            self._root.zero_grad()
        self._gradients.attach(parameters)
        replay = self._recorder.record(lambda: sums.update(work.run(inputs.batch, inputs.scales)))
        log.info(f"Recorded a CUDA graph for batch shape {len(self._recordings) + 1}.", extra=FILE_ONLY)
        return _Recording(inputs, parameters, replay, sums)

    def _replay(self, recording: _Recording, work: Pass) -> Sums:
        recording.inputs.fill(work.batch, work.scales)
        self._gradients.attach(recording.parameters)
        recording.replay()
        # The next graph reuses their memory.
        return {name: value.clone() if torch.is_tensor(value) else value for name, value in recording.sums.items()}
