"""How many processes read a split. It changes no result, so `auto` is chosen anew at each start."""

import math
import random
import shutil
import time
from pathlib import Path

from framework.config.schema import Training
from framework.data.in_memory import InMemory
from framework.data.loading.batches import SampleReader
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import Tasks
from framework.data.shards.samples import ShardSamples
from framework.distributed.backends.base import World
from framework.step.transfer import tensors_in
from framework.utils import devices
from framework.utils.memory import available_memory

_MOST = 32
_MOST_FOR_SMALL_SAMPLES, _SMALL_BYTES = 8, 2**14  # Such as texts: more workers would only take longer to start.
_BATCHES_A_WORKER = 3  # Two that wait, and one that is being joined.
_HANDOVER_SECONDS = 3e-4  # What it costs a rank to take one tensor from a worker, however small.
_SHARED_MEMORY = Path("/dev/shm")  # Where those wait. A container may have only 64 MB of it.


def given_workers(settings: Training) -> int | None:
    return None if settings.num_workers == "auto" else settings.num_workers


def loader_workers(reader: SampleReader, settings: Training, world: World, training: bool) -> int:
    """Return the number of loader processes. To choose it, this may read a few batches."""
    if (wanted := given_workers(settings)) is not None:
        return wanted
    dataset, spare = reader.dataset, min(_MOST, world.placement.cores - 1)
    if not gains_by_workers(reader, world):
        return 0
    if is_stream(dataset):  # Each worker walks all of it.
        return min(spare, _MOST_FOR_SMALL_SAMPLES)
    tensors = tensors_in(reader.read_batch([0], 0, [0]))
    if _reads_within(reader, math.ceil(settings.batch_size / world.dp_size), _HANDOVER_SECONDS * len(tensors)):
        return 0
    sample = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    limits = [spare, _MOST_FOR_SMALL_SAMPLES if sample < _SMALL_BYTES else _MOST]
    if not training:  # A worker reads whole batches.
        limits.append(math.ceil(len(dataset) / settings.batch_size))
    # The node's ranks share its memory, and so do each one's splits.
    waiting = _BATCHES_A_WORKER * sample * settings.batch_size / world.dp_size * (world.size / world.placement.nodes)
    return min(*limits, int(_room() / (2 if training else 4) // max(waiting, 1)))


def gains_by_workers(reader: SampleReader, world: World) -> bool:
    """On a CPU, the cores are better spent on the model. A Mac would have to spawn its workers."""
    is_resident = isinstance(reader.dataset, InMemory) and reader.dataset.device == world.device
    return devices.has_streams(world.device) and not is_resident


def _reads_within(reader: SampleReader, samples: int, seconds: float) -> bool:
    """Each try takes other samples, which no cache holds yet. Few come first, so a slow dataset is soon found out."""
    if isinstance(reader.dataset, ShardSamples | Tasks):  # A sample from anywhere may cost a download.
        return False
    generator = random.Random(0)

    def is_quick(count: int) -> bool:
        indices, began = generator.choices(range(len(reader.dataset)), k=count), time.perf_counter()
        try:
            reader.read_batch(indices, 0, indices)
        except Exception:  # They may not fit into one batch. A bad sample is reported where the run comes to it.
            return False
        return time.perf_counter() - began < seconds

    return all(any(is_quick(count) for _ in range(3)) for count in (1, min(8, samples), samples))


def _room() -> int:
    shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else math.inf
    return int(min(shared, available_memory() / 2))
