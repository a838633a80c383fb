"""The dataset's task: making it, trying it before training, and describing it for `model/`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framework.config.specs import public_path
from framework.contracts import Batch, Columns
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
from framework.utils.process_state import evaluating, restoring_randomness

_SHIPPED = {f"framework.tasks.{name}" for name in PUBLIC["framework.tasks"]}
_TRIED = 3  # Samples.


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
                _try_task(task, train_module, reader, list(indices[:_TRIED]))


def _try_task(task: TaskAdapter, train_module: TrainModule, reader: SampleReader, indices: list[int]) -> None:
    def decoded(batch: Batch, ids: list[Any]) -> Columns | None:
        try:
            output, _ = without_gradients(lambda: train_module(batch, "cpu", len(ids), scored=False))
        except Exception:
            return None  # The model may need its own device. A real fault of it shows in the first update.
        return task.decode(output, batch, ids)

    batch = reader.read_batch(indices, 0, indices)
    ids, (name, dataset, own) = as_list(batch.get("id", indices)), locate(reader.dataset, indices[0])
    if (predictions := decoded(batch, ids)) is not None:
        is_labelled = has_targets(dataset)
        row = rows_of({"id": ids, **predictions, **(task.truth(batch, ids) if is_labelled else {})})[0]
        task.review(row, is_labelled)
        if task.has("draw"):
            task.draw(sample_to_draw(reader.dataset, indices[0]), row)
    if hasattr(dataset, "sample") and not task.has("make_batch"):  # At inference, a sample has no targets.
        inputs = {key: value for key, value in dataset.sample(own).items() if key in task.inputs}
        decoded({**task.collate([{**task.encode(inputs), "id": 0}]), **({"task": name} if name else {})}, [0])


def _parts(data: Data) -> list[str]:
    return list(parts) if isinstance(parts := data.info.get("tasks"), Mapping) else []


def _takes_arguments(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in parameters)
