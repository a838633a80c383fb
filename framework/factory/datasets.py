"""Preparing and loading the data. This is the one caller of `prepare_data`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.specs import Specs
from framework.data.builder import ANYTHING, DatasetBuilder
from framework.data.in_memory import InMemory
from framework.data.loading.batches import SampleReader
from framework.data.loading.inspection import batch_keys, compare_across_ranks
from framework.data.loading.loaders import DataLoader, IndexedLoader
from framework.data.loading.sampler import BatchSampler, MicroBatchSplitter
from framework.data.loading.sampling import sampling_weights
from framework.data.loading.streams import StreamLoader, StreamReader, is_stream
from framework.data.loading.tasks import Tasks
from framework.data.loading.workers import WorkerPool
from framework.distributed.backends.base import Backend, World
from framework.factory.components import Components
from framework.records.init_from import inherited_words
from framework.utils.console import EVERY_RANK, log
from framework.utils.seeding import key, seed_all

_MAX_AUTOMATIC_WORKERS = 8
_RESIDENT_SHARE = 0.1  # Of the GPU's memory. The rest is for activations and the optimizer, which come later.


@dataclass(frozen=True)
class Data:
    readers: dict[str, SampleReader]  # The splits that exist and are not empty.
    keys: dict[str, dict[str | None, set[str]]]  # Of each split's batches, by task; None outside a mixture.
    info: dict[str, Any]
    processors: dict[str, Any]  # As specs.

    @property
    def savable_info(self) -> dict[str, Any] | None:
        """None if JSON would not give it back unchanged."""
        try:
            saved: dict[str, Any] = json.loads(json.dumps(self.info, allow_nan=False))
        except (TypeError, ValueError):
            return None
        return saved if saved == self.info else None


def run_first(name: str, function: Callable[[], None], config: Config, world: World) -> None:
    """Run `function` on global rank 0, or on each node's first rank, and then let all ranks pass a barrier."""
    coordinator = world.coordinator
    on_each_node = config.settings.distributed.prepare_on == "node"
    if world.placement.leads_node if on_each_node else coordinator.rank == 0:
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
    splits: Sequence[str],
    config: Config,
    world: World,
    saved_info: Mapping[str, Any] | None = None,
) -> Data:
    """With the `saved_info` of a trained run, classes and sizes stay as they were, whatever the data."""
    settings, component, specs = config.settings, components["dataset"], Specs()
    injected = {**(inherited_words(config) if saved_info is None else saved_info), "data_dir": settings.env.data_dir}
    by_task = {f"dataset.datasets.{task}": own for task, own in (saved_info or {}).get("tasks", {}).items()}

    def make_builder(specs: Specs | None = None) -> Any:
        needs = {"model_needs": _needs_of(components["model"])} if component.takes("model_needs") else {}
        seed_all(key(settings.training.seed, "dataset"))
        builder = component.build(injected | needs, specs, by_task)
        builder.needed_splits, builder.run_type = splits, settings.run_type
        return builder

    def prepare() -> None:
        preparer = make_builder()  # Of its own, so that rank 0 loads with no state that the others lack.
        if type(preparer).prepare_data is not DatasetBuilder.prepare_data:
            with _data_lock(Path(settings.env.data_dir), type(preparer).__name__):
                preparer.prepare_data()

    run_first("prepare_data", prepare, config, world)
    with world.coordinator.no_timeout():
        builder = make_builder(specs)
    readers, keys = {}, {}
    for split in splits:
        # One key for all splits: a random_split inside load() must fall the same way for each.
        seed_all(key(settings.training.seed, "load"))
        dataset = builder.load(split)
        whole_batches = hasattr(dataset, "get_batch") and type(builder).collate is DatasetBuilder.collate
        reader = SampleReader(dataset, split, settings.training.seed, builder.collate, whole_batches)
        if dataset is not None and (found := batch_keys(reader)):
            readers[split], keys[split] = reader, found
    compare_across_ranks(readers, world.coordinator)
    info = dict(builder.info() if saved_info is None else saved_info)
    return Data(readers, keys, info, _described(builder.processors(), specs) if saved_info is None else {})


def _needs_of(model: Component) -> dict[str, dict[str, Any]]:
    """The inputs that the model's parts read, and how they want each processed."""
    needs: dict[str, dict[str, Any]] = {}
    for part in model.with_nested():
        silent: dict[str, Any] = {} if part.path.startswith("framework.") else {ANYTHING: {}}
        for name, wanted in (part.ask("data_needs") or silent).items():
            needs[name] = needs.get(name, {}) | wanted
    return needs


def _described(processors: Mapping[str, Any], specs: Specs) -> dict[str, Any]:
    try:
        return dict(specs.describe(processors))
    except TypeError as error:
        log.warning(f"The dataset's processors cannot be saved with the model: {error}.")
        return {}


def keep_on_device(data: Data, config: Config, world: World, teardown: ExitStack) -> None:
    """Move to the GPU the splits that can live there, while they take no more than their share of its memory."""
    if world.device.type != "cuda" or config.settings.training.num_workers:
        return
    room = _RESIDENT_SHARE * torch.cuda.get_device_properties(world.device).total_memory
    for reader in data.readers.values():
        if reader.whole_batches and isinstance(reader.dataset, InMemory) and reader.dataset.nbytes <= room:
            room -= reader.dataset.nbytes
            teardown.callback(reader.dataset.place, torch.device("cpu"))
            try:
                reader.dataset.place(world.device)
                reader.read_batch([0], 0, [0])
            except (RuntimeError, TypeError) as error:  # Such as a transform with constants on the CPU.
                reader.dataset.place(torch.device("cpu"))
                log.warning(f"The {reader.split} split stays on the CPU, since it fails on the GPU: {error}")


def loader_workers(reader: SampleReader, config: Config, world: World) -> int:
    if (wanted := config.settings.training.num_workers) is not None:
        return wanted
    if world.device.type == "cpu" or (isinstance(reader.dataset, InMemory) and reader.dataset.device == world.device):
        return 0  # On a CPU, the cores are better spent on the model.
    return min(_MAX_AUTOMATIC_WORKERS, world.placement.cores - 1)


def slow_data_remedy(reader: SampleReader, config: Config, world: World) -> str | None:
    workers = loader_workers(reader, config, world)
    if reader.whole_batches and not workers:
        return None
    more = f"Try training.num_workers={max(2, 2 * workers)}, with a core for each."
    return more if reader.whole_batches else f"{more} A split that fits in memory is fastest as a framework.InMemory."


def build_loader(reader: SampleReader, config: Config, backend: Backend, training: bool) -> DataLoader:
    settings, world = config.settings.training, backend.world
    workers = loader_workers(reader, config, world)
    pool = WorkerPool(world.coordinator, workers, settings.worker_start_method, pin_memory=world.device.type == "cuda")
    splitter = MicroBatchSplitter(settings.micro_batch_size, world.coordinator.rank, world.coordinator.world_size)
    if is_stream(reader.dataset):
        if training and settings.sampling in ("weighted", "balanced"):
            raise config.error("training.sampling", f"{settings.sampling} needs a dataset with indices, not a stream.")
        # Evaluation keeps the dataset's order, which shards would mix.
        sharded = training and hasattr(reader.dataset, "shard")
        return StreamLoader(StreamReader(reader, settings.batch_size, splitter, sharded), pool, backend)
    sampling = settings.sampling if training else "sequential"
    seed = None if sampling == "sequential" else settings.seed
    if isinstance(reader.dataset, Tasks):
        if sampling in ("weighted", "balanced"):
            raise config.error("training.sampling", f"{sampling} is not for a mixture. See dataset.sampling.")
        return IndexedLoader(reader, reader.dataset.sampler(settings.batch_size, seed, training), splitter, pool)
    with world.coordinator.no_timeout():  # Balancing may read every sample.
        sampler = BatchSampler(len(reader.dataset), settings.batch_size, seed, sampling_weights(sampling, reader))
    return IndexedLoader(reader, sampler, splitter, pool)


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
