"""Preparing and loading the data. This is the one caller of `prepare_data`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from framework.config.instantiate import Component
from framework.config.specs import Specs
from framework.contracts import Batch
from framework.data.builder import DatasetBuilder
from framework.data.items import positional_inputs
from framework.data.loading.batches import SampleReader
from framework.data.loading.dataset_state import DatasetState
from framework.data.loading.inspection import compare_across_ranks, first_batches
from framework.data.task_adapter import TaskAdapters
from framework.distributed.backends.base import World
from framework.errors import DataError, SettingError, suggest
from framework.factory.components import Components
from framework.factory.pretrained import Decisions, needs_of
from framework.losses.regression import Regression
from framework.losses.tensor_loss import is_regression
from framework.training.integration import Integration
from framework.utils.activity import doing
from framework.utils.console import EVERY_RANK, log
from framework.utils.seeding import key, seed_all


@dataclass(frozen=True)
class Data:
    readers: dict[str, SampleReader]  # The splits that exist and are not empty.
    # Each holds one sample. They go by split and task, which is None outside a mixture.
    first_batches: dict[str, dict[str | None, Batch]]
    info: dict[str, Any]
    processors: dict[str, Any]  # As specs.
    builder: DatasetBuilder
    integration: Integration
    pretrained: Decisions
    shares: dict[str, dict[str, float]]  # The builder's `split_shares`.
    specs: Specs  # They describe the builder and its parts.
    tasks: TaskAdapters = field(default_factory=TaskAdapters)  # They are made last, from the finished info.

    def with_shares(self, results: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Each split's scores with its shares, for `result.json`."""
        return {split: {**results.get(split, {}), **self.shares.get(split, {})} for split in {**self.shares, **results}}

    @property
    def may_reorder(self) -> bool:
        """Whether a batch's rows may be in another order than its samples."""
        return self.builder.collate_may_reorder

    @property
    def keys(self) -> dict[str, dict[str | None, set[Any]]]:
        return {split: {task: set(batch) for task, batch in own.items()} for split, own in self.first_batches.items()}

    @property
    def savable_info(self) -> dict[str, Any] | None:
        """Return the info, or None if JSON would not give it back unchanged."""
        try:
            saved: dict[str, Any] = json.loads(json.dumps(self.info, allow_nan=False))
        except (TypeError, ValueError):
            return None
        return saved if saved == self.info else None

    def task_of(self, entry: Component) -> str | None:
        """The task of a mixture to which a loss or metric is confined."""
        task, known = entry.options.get("for_task"), self.info.get("tasks", {})
        if task is not None and task not in known:
            raise SettingError(f"{entry.key}.for_task", f"the dataset has no task '{task}'. {suggest(task, known)}")
        return None if task is None else str(task)


def run_first(name: str, function: Callable[[], None], world: World) -> None:
    """Run `function` on global rank 0, or on each node's first rank, and then let all ranks pass a barrier."""
    coordinator = world.coordinator
    if world.prepares:
        with coordinator.no_timeout():
            try:
                coordinator.run_alone(name, function)
            except ValueError as error:
                if "process group has not been initialized" in str(error):
                    error.add_note(
                        f"One rank runs '{name}' alone, so it cannot hold a barrier or collective. Remove it."
                    )
                raise
    coordinator.barrier(name)


def load_data(
    components: Components,
    integration: Integration,
    splits: Sequence[str],
    world: World,
    *,
    seed: int,
    run_type: str,
    injected: Mapping[str, Any],
    pretrained: Decisions,
    saved_info: Mapping[str, Any] | None = None,
    class_order: Sequence[Any] = (),
) -> Data:
    """With the `saved_info` of a trained run, classes and sizes stay as they were, whatever the data.

    A dataset that finds the classes of `class_order` numbers them in that order.
    """
    component, specs, injected = components["dataset"], Specs(), {**(saved_info or {}), **injected}
    by_task = {f"dataset.datasets.{task}": own for task, own in (saved_info or {}).get("tasks", {}).items()}

    def make_builder(specs: Specs | None = None) -> Any:
        needs = {"model_needs": needs_of(components["model"], pretrained)} if component.takes("model_needs") else {}
        if needs and class_order:
            needs["model_needs"] |= {"classes": {"order": list(class_order)}}
        seed_all(key(seed, "dataset"))
        own, of_tasks = dict(injected | needs), dict(by_task)
        for task in _regressed(components) if needs else ():
            real = {"model_needs": needs["model_needs"] | {"label": {"real": True}}}
            if task is None:
                own |= real
            else:
                of_tasks[f"dataset.datasets.{task}"] = by_task.get(f"dataset.datasets.{task}", {}) | real
        builder = integration.dataset(lambda: component.build(own, specs, of_tasks))
        builder.needed_splits, builder.run_type = splits, run_type
        return builder

    @doing("preparing the data")
    def prepare() -> None:
        preparer = make_builder()  # It is a separate builder, so that rank 0 loads with no state that the others lack.
        if type(preparer).prepare_data is not DatasetBuilder.prepare_data:
            with _data_lock(Path(injected["data_dir"]), type(preparer).__name__):
                preparer.prepare_data()

    run_first("prepare_data", prepare, world)
    with world.coordinator.no_timeout():
        builder = make_builder(specs)
    readers, batches, epochs = {}, {}, dict[int, int]()
    for split in splits:
        # One key for all splits: a random_split inside load() must fall the same way for each.
        seed_all(key(seed, "load"))
        dataset = builder.load(split)
        whole_batches = (
            hasattr(dataset, "get_batch") and getattr(builder.collate, "__func__", None) is DatasetBuilder.collate
        )
        reader = SampleReader(dataset, split, seed, builder.collate, whole_batches, DatasetState(dataset, epochs))
        if dataset is not None and (found := first_batches(reader)):
            readers[split], batches[split] = reader, found
    _refuse_unlike_tuples(batches)
    compare_across_ranks(readers, world.coordinator)
    info = dict(builder.info() if saved_info is None else saved_info)
    processors = _described(builder.processors(), specs) if saved_info is None else {}
    shares = {} if run_type == "predict" else _shares(builder, list(readers), world)
    return Data(readers, batches, info, processors, builder, integration, pretrained, shares, specs)


def _shares(builder: DatasetBuilder, splits: Sequence[str], world: World) -> dict[str, dict[str, float]]:
    if type(builder).split_shares is DatasetBuilder.split_shares:
        return {}

    def measure() -> dict[str, dict[str, float]]:
        found = builder.split_shares()
        return {split: dict(found[split]) for split in splits if found.get(split)}

    with world.coordinator.no_timeout():
        return world.coordinator.on_rank_zero("shares", measure)


def _regressed(components: Components) -> set[str | None]:
    """The tasks whose labels are to be read as numbers."""
    losses = [
        loss for loss in components.group("losses").values() if loss.spec.get("target_key", "targets") == "targets"
    ]
    return {loss.options.get("for_task") for loss in losses if loss.target is Regression or is_regression(loss.target)}


def _refuse_unlike_tuples(batches: dict[str, dict[str | None, Batch]]) -> None:
    """A split that leaves out its targets would have its last input taken for them."""
    for split, own in batches.items():
        for task in own.keys() & batches.get("train", {}).keys():
            ours, trained = (len(positional_inputs(batches[name][task])) for name in (split, "train"))
            if ours != trained:
                raise DataError(
                    f"dataset: an item of {split} has {ours} elements before its target, and one of train has "
                    f"{trained}. Give all splits the same, and end an item that has no target with None."
                )


def _described(processors: Mapping[str, Any], specs: Specs) -> dict[str, Any]:
    try:
        return dict(specs.describe(processors))
    except TypeError as error:
        remedy = "Without them, model/ could not read raw inputs. Give it that method, or leave it out of processors()."
        raise SettingError("dataset", f"its processors cannot be saved with the model: {error}.\n{remedy}") from None


@contextmanager
def _data_lock(data_dir: Path, name: str) -> Iterator[None]:
    """Each job has a rank 0 of its own. Those that share a data folder prepare in turn."""
    lock = FileLock(data_dir / ".locks" / (re.sub(r"\W", "_", name) + ".lock"))
    with ExitStack() as stack:
        try:
            Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.acquire(timeout=1))
        except Timeout:
            log.info(f"Another job is preparing {name} in {data_dir}. Waiting for it.", extra=EVERY_RANK)
            stack.enter_context(lock)
        except OSError as error:
            log.warning(f"Preparing without a lock, since {data_dir} cannot be written: {error.strerror}.")
        yield
