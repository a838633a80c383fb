"""The dataset's task: making it, trying it before training, and describing it for `model/`."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framework.config.instantiate import Component
from framework.config.specs import public_path
from framework.contracts import Batch, Output, Sample
from framework.data.loading.batches import SampleReader, as_list
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import has_targets, locate, sample_to_draw
from framework.data.task_adapter import TaskAdapter, TaskAdapters
from framework.errors import SettingError
from framework.factory.datasets import Data
from framework.public import PUBLIC
from framework.step.forward import without_gradients
from framework.step.train_module import TrainModule
from framework.targets.kinds import info_of
from framework.targets.outputs import rows_of
from framework.tasks.defaults import default_task
from framework.utils.files import plain
from framework.utils.process_state import evaluating, restoring_randomness

_SHIPPED = {f"framework.tasks.{name}" for name in PUBLIC["framework.tasks"]}
_TRIED = 3  # Samples.
_FORGOTTEN = (
    "learns something that a trained run would not have: built again without that call, the task {}.\n"
    "Return each such value from info(), as JSON can hold it, and give the constructor an argument of the same name."
)


def with_tasks(data: Data) -> Data:
    """A mixture has a task for each of its parts."""
    names, made = [None, *_parts(data)], data.builder.make_task(data.info)
    given = made if isinstance(made, Mapping) else dict.fromkeys(names, made)
    tasks = {name: given.get(name) or default_task(dict(info_of(data.info, name))) for name in names}
    return replace(data, tasks=TaskAdapters({name: TaskAdapter(task) for name, task in tasks.items()}))


def describe_tasks(data: Data) -> Any:
    """Return the spec that builds the task again or, of a mixture, one for each part."""

    def describe(task: Any) -> Any:
        try:
            return data.specs.describe(task)
        except TypeError as error:
            if not _takes_arguments(type(task)):
                return {"_target_": public_path(type(task))}
            remedy = "Make it a part of the config, or give it that method, which returns its constructor's arguments."
            raise SettingError("dataset", f"its task cannot be saved with the model: {error}.\n{remedy}") from None

    return {name: describe(data.tasks[name].own) for name in _parts(data)} or describe(data.tasks[None].own)


def check_tasks(train_module: TrainModule, data: Data, has_weights: bool) -> None:
    """Most methods of a task first run in an evaluation, or after training. A mistake in one should show at once."""
    for task in data.tasks.values():
        if task.has("check_model"):
            task.own.check_model(train_module.model)
    split, reader = next(iter(data.readers.items()))
    for name in data.first_batches[split] if has_weights and not is_stream(reader.dataset) else ():
        task = data.tasks[name]
        if public_path(type(task.own)) not in _SHIPPED and not task.generates:
            indices = range(len(reader.dataset)) if name is None else reader.dataset.indices_of(name)
            with restoring_randomness(), evaluating(train_module):
                _try_task(task, train_module, reader, list(indices[:_TRIED]), data)


def _try_task(
    task: TaskAdapter, train_module: TrainModule, reader: SampleReader, indices: list[int], data: Data
) -> None:
    def run(batch: Batch, samples: int) -> Output | None:
        try:
            output: Output = without_gradients(lambda: train_module(batch, "cpu", samples, scored=False))[0]
        except Exception:
            return None  # The model may need its own device. A real fault of it shows in the first update.
        return output

    batch = reader.read_batch(indices, 0, indices)
    ids, (name, dataset, own) = as_list(batch.get("id", indices)), locate(reader.dataset, indices[0])
    if (output := run(batch, len(ids))) is not None:
        predictions, is_labelled = task.decode(output, batch, ids), has_targets(dataset)
        row = rows_of({"id": ids, **predictions, **(task.truth(batch, ids) if is_labelled else {})})[0]
        task.review(row, is_labelled)
        if task.has("draw"):
            task.draw(sample_to_draw(reader.dataset, indices[0]), row)
        if task.has("mark"):
            task.mark(sample_to_draw(reader.dataset, indices[0]), row)
    if not hasattr(dataset, "sample") or task.has("make_batch"):
        return

    def answers(asked: TaskAdapter, sample: Sample) -> list[Any]:
        with restoring_randomness():
            inputs = {key: value for key, value in sample.items() if key in asked.inputs}  # As at inference.
            batch = {**asked.collate([{**asked.encode(inputs), "id": 0}]), **({"task": name} if name else {})}
            predictions = None if (output := run(batch, 1)) is None else asked.decode(output, batch, [0])
            return [asked.encode(sample), predictions]

    sample = dataset.sample(own)
    now = answers(task, dict(sample))
    if not task.has("info") or not (key := data.specs.entry_of(task.own)[0]):
        return
    # What `info` has left on the task is gone later, unless its constructor gets it back. `model/` builds it with
    # its `export_arguments()`, and an evaluation from the config alone.
    for spec in (data.specs.describe(task.own), data.specs.as_configured(task.own)):
        saved = Component(key, spec, SettingError)
        try:
            later = answers(TaskAdapter(saved.build(info_of(data.savable_info or {}, name))), dict(sample))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise task.error("info", _FORGOTTEN.format(f"fails with {error!r:.200}")) from error
        if _as_text(later) != _as_text(now):
            raise task.error("info", _FORGOTTEN.format("encodes or decodes a sample differently"))


def _as_text(value: Any) -> str:
    """Tensors, NaN and other objects cannot be compared with ==."""
    return json.dumps(plain(value), default=lambda other: type(other).__name__)


def _parts(data: Data) -> list[str]:
    return list(parts) if isinstance(parts := data.info.get("tasks"), Mapping) else []


def _takes_arguments(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in parameters)
