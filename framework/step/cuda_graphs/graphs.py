"""A run's graphs. Whatever goes wrong with them, the run says why and goes on eagerly, to the same result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framework.distributed.backends.base import World
from framework.optim.optimizers import Optimizers
from framework.step.cuda_graphs.checks import ReplayMismatch
from framework.step.cuda_graphs.module_state import ModuleState
from framework.step.cuda_graphs.passes import Pass, PassGraphs
from framework.step.cuda_graphs.steps import StepGraph, TensorRates, is_recordable
from framework.step.train_module import Sums, TrainModule
from framework.utils.console import EVERY_RANK, FILE_ONLY, log
from framework.utils.devices import autocast
from framework.utils.recorder import Recorder


class Graphs:
    def __init__(
        self, recorder: Recorder, train_module: TrainModule, optimizers: Optimizers, world: World, is_exact: bool
    ) -> None:
        """`is_exact` says that all kernels are deterministic. Otherwise even two eager passes may differ."""
        self._recorder, self._root, self._optimizers, self._world = recorder, train_module, optimizers, world
        self._tolerance = 1e-4 if is_exact else 2e-2
        self._state = ModuleState(train_module)
        self._rates = {
            name: TensorRates(item.optimizer, world.device)
            for name, item in optimizers.named.items()
            if is_recordable(item.optimizer) and not optimizers.scaler.is_enabled()
        }
        self._passes: PassGraphs | None = None
        self._steps: dict[str, StepGraph] = {}
        self._replays_all = False  # The passes in hand, so that the gradients lie where a recorded step reads them.
        self.gave_up = False

    def replays_for(self, passes: Sequence[Pass | None]) -> list[Callable[[], Sums] | None]:
        """Return what to call in place of each pass of an update. None runs eagerly."""
        replays: list[Callable[[], Sums] | None] = [None] * len(passes)
        try:
            if not self.gave_up:
                graphs, trained = self._current_passes(), self._state.trained()
                replays = [graphs.replay_for(self._for_graph(work, trained)) if work else None for work in passes]
        except Exception as error:  # If the fault is not the graph's, eager code raises it again.
            self._give_up(error)
        self._replays_all = all(replays)
        return replays

    def step(self, name: str, step: Callable[[], None]) -> None:
        """The rate is a tensor in eager steps too: a resume runs eagerly what was a replay, and must round alike."""
        if (rates := self._rates.get(name)) is None:
            step()
            return
        rates.refresh()
        replay = None
        try:
            if self._replays_all and name in self._steps:
                replay = self._steps[name].replay_for(step)
        except Exception as error:
            self._give_up(error)
        if replay:
            replay()
            return
        with rates.in_place():
            step()

    def close(self) -> None:
        self._passes, self._steps = None, {}
        self._recorder.forget_graphs()

    def _current_passes(self) -> PassGraphs:
        """After a change to the model, all is recorded anew."""
        if self._state.has_changed() or self._passes is None:
            self.close()
            self._passes = PassGraphs(self._recorder, self._root, self._world.device, self._tolerance)
            self._steps = {
                name: StepGraph(self._recorder, self._optimizers.named[name].optimizer, rates, self._tolerance)
                for name, rates in self._rates.items()
            }
        return self._passes

    def _for_graph(self, work: Pass, trained: object) -> Pass:
        """A model's `graph_inputs` turns a batch of any shape into one of a few shapes, which it reads as well."""
        reshape = getattr(self._root.model, "graph_inputs", None)
        with autocast(self._world.device.type, self._root.dtype):
            return replace(work, batch=reshape(work.batch) if reshape else work.batch, kind=(work.kind, trained))

    def _give_up(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, ReplayMismatch) else f"{type(error).__name__}: {error}".splitlines()[0]
        rank = self._world.coordinator.rank
        log.warning(
            f"{f'Rank {rank} goes' if rank else 'Going'} on without CUDA graphs: {reason.rstrip('.')}.",
            extra=EVERY_RANK if rank == 0 else FILE_ONLY,
        )
        self.gave_up = True
        self.close()
