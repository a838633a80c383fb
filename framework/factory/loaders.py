"""The data loader of a split: its sampler, its workers, and where its samples live."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from framework.config.schema import Training
from framework.data.in_memory import InMemory
from framework.data.loading.batches import SampleReader
from framework.data.loading.image_bytes import ByteReader, NormalisingLoader, can_stay_bytes, postpone
from framework.data.loading.lengths import SortingSampler
from framework.data.loading.loaders import DataLoader, IndexedLoader
from framework.data.loading.sampler import BatchSampler, MicroBatchSplitter, Sampler
from framework.data.loading.sampling import sampling_weights
from framework.data.loading.streams import StreamLoader, StreamReader, is_stream
from framework.data.loading.tasks import Tasks
from framework.data.loading.transforms import BatchTransforms, Transform
from framework.data.loading.workers import WorkerPool
from framework.data.shards.samples import ShardSamples
from framework.distributed.backends.base import Backend, World
from framework.distributed.fixed_order import fixed_order
from framework.errors import SettingError
from framework.factory.components import Components
from framework.factory.speedups.loader_workers import gains_by_workers, given_workers, loader_workers
from framework.factory.speedups.padding import has_lengths
from framework.utils import devices
from framework.utils.console import log

# This is a share of the GPU's memory. The rest is for activations and the optimizer, which come later.
_RESIDENT_SHARE = 0.1


def keep_on_device(readers: Iterable[SampleReader], settings: Training, world: World, teardown: ExitStack) -> None:
    """Move to the GPU the splits that can live there, while they take no more than their share of its memory."""
    if given_workers(settings) or not (room := _RESIDENT_SHARE * devices.memory(world.device)):
        return
    for reader in readers:
        if reader.whole_batches and isinstance(reader.dataset, InMemory) and reader.dataset.nbytes <= room:
            room -= reader.dataset.nbytes
            teardown.callback(reader.dataset.place, torch.device("cpu"))
            try:
                reader.dataset.place(world.device)
                reader.read_batch([0], 0, [0])
            except (RuntimeError, TypeError) as error:  # Such as a transform with constants on the CPU.
                reader.dataset.place(torch.device("cpu"))
                log.warning(f"The {reader.split} split stays on the CPU, since it fails on the GPU: {error}")


def slow_data_remedy(reader: SampleReader, settings: Training, world: World) -> str | None:
    workers = given_workers(settings)
    if workers is None and gains_by_workers(reader, world):
        more = f"Give each rank more cores than {world.placement.cores}, and /dev/shm room for their batches."
    elif reader.whole_batches and not workers:
        return None
    else:
        more = f"Try training.num_workers={max(2, 2 * (workers or 0))}, with a core for each."
    return more if reader.whole_batches else f"{more} A split that fits in memory is fastest as a framework.InMemory."


def build_batch_transforms(
    components: Components, info: Mapping[str, Any], settings: Training
) -> BatchTransforms | None:
    if not (entries := components.group("batch_transforms")):
        return None
    if settings.precompute_frozen:
        raise SettingError("training.precompute_frozen", "would encode the samples without batch_transforms.")
    return BatchTransforms({name: entry.build(info) for name, entry in entries.items()}, settings.seed)


def build_loader(
    reader: SampleReader,
    settings: Training,
    backend: Backend,
    training: bool,
    transforms: BatchTransforms | None = None,
) -> DataLoader:
    in_bytes = can_stay_bytes(reader, transforms)
    reader = ByteReader(**vars(reader)) if in_bytes else reader
    workers = loader_workers(reader, settings, backend.world, training)
    loader = _loader(reader, settings, backend, training, postpone if in_bytes and transforms else transforms, workers)
    if workers:
        reader.state.forget_handles()
    if in_bytes:
        return NormalisingLoader(loader, reader.dataset.image_reader, transforms, backend.world.device)
    return loader


def _loader(
    reader: SampleReader,
    settings: Training,
    backend: Backend,
    training: bool,
    transforms: Transform | None,
    workers: int,
) -> DataLoader:
    world, order = backend.world, fixed_order(settings, backend)
    pool = WorkerPool(
        world.coordinator,
        workers,
        settings.worker_start_method,
        pin_memory=devices.has_streams(world.device),
        one_thread=order is not None and torch.get_num_threads() > 1,
    )
    splitter = MicroBatchSplitter(
        settings.known_micro_batch_size, world.dp_rank, world.dp_size, order.leaves if order else None
    )
    drop_last = training and settings.drop_last
    if drop_last and (fewest := min(_sizes(reader), default=settings.batch_size)) < settings.batch_size:
        raise SettingError("training.drop_last", f"would leave nothing of {fewest} samples. Lower training.batch_size.")
    sorts = training and settings.sort_by_length and has_lengths(reader)
    if is_stream(reader.dataset):
        if training and settings.sampling in ("weighted", "balanced"):
            raise SettingError("training.sampling", f"{settings.sampling} needs a dataset with indices, not a stream.")
        # Evaluation keeps the dataset's order, which shards would mix.
        sharded = training and hasattr(reader.dataset, "shard")
        if sharded and order and world.dp_size > 1:
            log.info("Each worker reads the whole stream, since shard() would give other batches at each world size.")
        return StreamLoader(
            StreamReader(reader, settings.batch_size, splitter, sharded and not order, transforms),
            pool,
            backend,
            drop_last,
        )
    with world.coordinator.no_timeout():  # Balancing may read every sample.
        sampler = _sampler(reader, settings, training, drop_last)
    if sorts:
        sampler = SortingSampler(sampler, reader.dataset, order.micro_batch_size if order else None)
    return IndexedLoader(reader, sampler, splitter, pool, transforms)


def _sampler(reader: SampleReader, settings: Training, training: bool, drop_last: bool) -> Sampler:
    sampling = settings.sampling if training else "sequential"
    seed = None if sampling == "sequential" else settings.seed
    if not isinstance(reader.dataset, Tasks):
        weights = sampling_weights(sampling, reader)
        shuffle = reader.dataset.shard_order if isinstance(reader.dataset, ShardSamples) else None
        return BatchSampler(len(reader.dataset), settings.batch_size, seed, weights, drop_last, shuffle)
    if sampling in ("weighted", "balanced"):
        raise SettingError("training.sampling", f"{sampling} is not for a mixture. See dataset.sampling.")
    return reader.dataset.sampler(settings.batch_size, seed, training, drop_last)


def short_batches(reader: SampleReader, settings: Training) -> list[int]:
    """The sizes of those that the run will come to, as far as they are known."""
    sizes = [] if settings.drop_last else _sizes(reader)
    reached = [size for size in sizes if size // settings.batch_size < (settings.max_updates or size + 1)]
    return [rest for size in reached if (rest := size % settings.batch_size)]


def largest_batch(reader: SampleReader, settings: Training) -> int:
    """A batch size above the size of the data gives batches of all of it."""
    return min(settings.batch_size, max(_sizes(reader), default=settings.batch_size))


def _sizes(reader: SampleReader) -> list[int]:
    if isinstance(reader.dataset, Tasks):
        return list(reader.dataset.sizes.values())
    return [] if is_stream(reader.dataset) else [len(reader.dataset)]
