"""Validation, testing and prediction with a module's own steps.

Batches are not cut here. Each rank runs one whole batch of the loader, and all then apply the records in order. A step
that sets an attribute or reads a metric may depend on the batch before it, so the batches after it are run again.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.loading.batches import LocalBatch, MicroBatch, as_list
from framework.errors import SettingError
from framework.evaluation.diagnostics import Diagnostics
from framework.evaluation.evaluator import Evaluator
from framework.evaluation.predictions import PredictionWriter
from framework.lightning.classes import LOOPS, defines
from framework.lightning.journal import Record, detached
from framework.lightning.steps import OUTPUT, Steps, of_all_ranks
from framework.step.forward import without_gradients
from framework.step.transfer import to_device, to_host
from framework.targets.outputs import per_sample_outputs
from framework.utils.devices import autocast
from framework.utils.process_state import modes_of, set_modes
from framework.utils.seeding import key, seed_all

_RESERVED = ("update", "split", "num_samples")


class StepEvaluator(Evaluator):
    before_test: Callable[[], None]
    watched = ""  # Early stopping's metric, which may be any name in `trainer.callback_metrics`.

    def score(self, split: str, safe_point: Callable[[], None]) -> dict[str, Any]:
        steps: Steps = self.train_module.rule
        self.diagnostics = Diagnostics(self.tasks, self.datasets[split])
        if split == "test":
            self.before_test()
        if steps.trainer.training and not steps.trainer.global_step:  # A validation before training leaves no trace.
            logged = dict(steps.trainer.callback_metrics)
            with steps.state.on_copies():
                values = self._score(split, safe_point)
            steps.trainer.callback_metrics.clear()
            steps.trainer.callback_metrics |= logged
            return values
        if steps.trainer.training:
            steps.held = steps.saved()
        return self._score(split, safe_point)

    def _score(self, split: str, safe_point: Callable[[], None]) -> dict[str, Any]:
        steps: Steps = self.train_module.rule
        with self._loop(split):
            samples = sum(record.samples for record in self._records(split, split, safe_point))
            values = steps.end_epoch(f"on_{LOOPS[split]}_epoch_end")
        if split == "val" and self.watched in steps.trainer.callback_metrics:
            values.setdefault(self.watched, float(steps.trainer.callback_metrics[self.watched]))
        values = {f"log/{name}" if name in _RESERVED else name: value for name, value in values.items()}
        # A module may log on rank 0 alone.
        values, logged = self.backend.share((values, to_host(steps.trainer.callback_metrics)), 0)
        steps.trainer.callback_metrics |= logged
        return values | {"num_samples": samples}

    def predict(self, split: str, writer: PredictionWriter, safe_point: Callable[[], None]) -> int:
        coordinator = self.backend.world.coordinator
        with writer.open(coordinator.rank == 0), self._loop("predict"):
            for record in self._records(split, "predict", safe_point):
                if coordinator.rank == 0:
                    ids, columns = to_host(record.events[OUTPUT])
                    writer.add(ids, columns, None)
            self.train_module.rule.call("on_predict_epoch_end")
        return coordinator.on_rank_zero(f"predictions of {split}", lambda: writer.rows)

    @contextmanager
    def _loop(self, loop: str) -> Iterator[None]:
        steps, name = self.train_module.rule, LOOPS[loop]
        before, modes = (steps.trainer.loop, steps.batch_idx), modes_of(steps.module)
        steps.trainer.loop, steps.samples = loop, 1
        try:
            with torch.no_grad():
                seed_all(key(self.seed, "evaluate", loop), self.backend.world.device)
                for hook in ("model_eval", "start", "epoch_start"):
                    steps.call(f"on_{name}_{hook}")
                steps.state.find_parts()
                yield
                steps.call(f"on_{name}_end")
        finally:
            steps.trainer.loop, steps.batch_idx = before
            set_modes(modes)
        if defines(steps.module, f"on_{name}_model_train"):
            steps.call(f"on_{name}_model_train")

    def _records(self, split: str, loop: str, safe_point: Callable[[], None]) -> Iterator[Record]:
        """Each batch's record, once it has been applied."""
        first = 0
        with closing(self._one_pass(self.loaders[split])) as local_batches:
            for local_batch in local_batches:
                safe_point()
                for record in self._round(local_batch, loop, first):
                    first += 1
                    yield record
        seed_all(
            key(self.seed, "evaluated", loop), self.backend.world.device
        )  # The ranks have drawn for other batches.

    def _round(self, local_batch: LocalBatch, loop: str, first: int) -> Iterator[Record]:
        done = samples = 0
        while samples < local_batch.size:
            own = {
                item.number: without_gradients(functools.partial(self._record, item, loop, first + item.number))
                for item in local_batch.micro_batches
                if not item.filler and item.number >= done
            }
            for record in of_all_ranks(self.backend, own):
                self.train_module.rule.commit([record])
                done, samples = done + 1, samples + record.samples
                yield record
                if record.reads_state:
                    break

    def _record(self, item: MicroBatch, loop: str, index: int) -> Record:
        steps, device, name = self.train_module.rule, self.backend.world.device, LOOPS[loop]

        def run() -> Any:
            # A step may write to its batch, and all but a round's first may be run again.
            batch = steps.placed(to_device(copy.deepcopy(item.batch) if item.number else item.batch, device))
            steps.call(f"on_{name}_batch_start", batch, index)
            with autocast(device.type, self.train_module.dtype):
                if loop == "predict" and not defines(steps.module, "predict_step") and _has_target(item):
                    output = steps.module(batch[0])
                else:
                    output = steps.step(loop, batch)
            steps.call(f"on_{name}_batch_end", output, batch, index)
            return (as_list(item.unread_ids), _columns(output, len(item.indices))) if loop == "predict" else None

        seed_all(key(self.seed, "evaluate", loop, index), device)
        steps.batch_idx = index
        with steps.trainer.logger.for_own_batch():
            record: Record = steps.recorded(len(item.indices), run)
        return record


def _has_target(item: MicroBatch) -> bool:
    return item.batch.keys() == {0, "targets"} and isinstance(item.batch[0], Tensor)


def _columns(output: Any, samples: int) -> dict[str, Any]:
    """What `predict_step` has returned, as the columns of a prediction file."""
    is_one_column = isinstance(output, list) and not any(getattr(item, "ndim", 0) for item in output)
    if output is None or isinstance(output, Mapping):
        columns = dict(output or {})
    elif isinstance(output, tuple | list) and not is_one_column:
        columns = {f"prediction_{position}": item for position, item in enumerate(output)}
    else:
        columns = {"prediction": output}
    for name, value in columns.items():
        value = list(value) if isinstance(value, tuple) else value.tolist() if isinstance(value, np.ndarray) else value
        columns[name] = value[None] if samples == 1 and isinstance(value, Tensor) and value.shape[:1] != (1,) else value
    if odd := columns.keys() - per_sample_outputs(columns, samples).keys():
        problem = f"predict_step() gives {min(odd)!r} with no row for each of the batch's {samples} samples."
        raise SettingError("model", f"{problem} Return tensors or lists whose first axis is the batch's.")
    return detached(columns)
