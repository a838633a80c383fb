"""A look at a few samples of each split before the first update."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from framework.contracts import Batch
from framework.data.loading.batches import SampleReader, summarise
from framework.data.loading.streams import SELF_SHARDING, is_stream, stream_items
from framework.data.loading.tasks import Tasks
from framework.distributed.control.coordinator import Coordinator
from framework.errors import DataError
from framework.utils.console import log

_PROBES = 8
_SAME_ORDER = "load() must give the same samples in the same order everywhere: sort listings, and compare the copies."


def first_batches(reader: SampleReader) -> dict[str | None, Batch]:
    """Return a batch of the first sample of each task, or under None outside a mixture. An empty split has none."""
    tasks: list[str | None] = list(reader.dataset.starts) if isinstance(reader.dataset, Tasks) else [None]
    return {task: batch for task in tasks for batch in single_samples(reader, task, 1)}


def single_samples(reader: SampleReader, task: str | None, count: int) -> Iterator[Batch]:
    """Up to `count` batches of one sample: spread over the split or the task, or from the start of a stream."""
    dataset = reader.dataset
    if is_stream(dataset):
        for item in islice(stream_items(reader, dataset, 0, 0), count):
            yield reader.join([dataset.process(item) if hasattr(dataset, "process") else item])
        return
    indices = range(len(dataset)) if task is None else dataset.indices_of(task)
    for index in indices[:: -(-len(indices) // count) or 1]:
        yield reader.read_batch([index], 0, [index])


def compare_across_ranks(readers: dict[str, SampleReader], coordinator: Coordinator) -> None:
    """Stop if index 5 is one sample here and another there, as unsorted listings of node-local copies make it."""
    if coordinator.world_size == 1:
        return
    own = {name: value for reader in readers.values() for name, value in _facts(reader).items()}
    reference = coordinator.on_rank_zero("data of rank 0", lambda: own)
    for name in {**reference, **own}:
        ours, theirs = own.get(name, "absent"), reference.get(name, "absent")
        if ours != theirs and None not in (ours, theirs):
            raise DataError(
                f"the ranks' data differ: {name} is {ours} here, and {theirs} on rank 0.\n"
                + (SELF_SHARDING if "stream" in name else _SAME_ORDER)
            )
    coordinator.barrier("data compared")


def probe_targets(reader: SampleReader) -> dict[str, str]:
    """Read a few samples' targets. Inputs are left out, since a library's next version may decode them otherwise."""
    if is_stream(reader.dataset):
        return {}
    found, unsteady = {f"the {reader.split} split": f"{len(reader.dataset):,} samples"}, []
    for index in _spread(len(reader.dataset)):
        item = reader.read(index, 0, index)
        if list(_checksums(item)) != list(_checksums(reader.read(index, 0, index))):
            unsteady.append(index)
        elif target := _rounded(_target_of(item)):
            found[f"sample {index} of the {reader.split} split"] = target
    if unsteady:
        log.warning(
            f"Sample {unsteady[0]} of the {reader.split} split differs between two readings, so the result depends on "
            "workers and interruptions. Draw from torch, numpy.random or random, and not from a generator of your own. "
            "Copy a stored sample before changing it."
        )
    return found


def _target_of(item: Any) -> Any:
    return item.get("targets") if isinstance(item, Mapping) else item[-1] if isinstance(item, tuple | list) else None


def _checksums(item: Any) -> Iterator[int]:
    if isinstance(item, Mapping | tuple | list):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _checksums(part)
    elif isinstance(item, torch.Tensor | np.ndarray | np.number | int | float):
        with suppress(TypeError, RuntimeError):
            if (values := np.asarray(item)).dtype != object:
                yield zlib.crc32(values.tobytes())


def _rounded(target: Any) -> str | None:
    if isinstance(target, torch.Tensor | np.ndarray | np.number | int | float):
        with suppress(TypeError, ValueError, RuntimeError):
            values = torch.as_tensor(target) if torch.is_tensor(target) else torch.tensor(target)
            if values.numel() == 1:
                return (
                    f"the target {values.item():.4g}" if values.is_floating_point() else f"the target {values.item()}"
                )
            return None if values.is_floating_point() else f"targets that sum to {values.sum().item()}"
    return None


def _spread(size: int) -> list[int]:
    return sorted({(size - 1) * step // (_PROBES - 1) for step in range(_PROBES)})


def _facts(reader: SampleReader) -> dict[str, Any]:
    """A sample that differs between two readings, by randomness that is not seeded, proves nothing: it is None."""
    first, second = _probe(reader), _probe(reader)
    return {name: value if second.get(name) == value else None for name, value in first.items()}


def _probe(reader: SampleReader) -> dict[str, Any]:
    dataset, split = reader.dataset, reader.split
    if is_stream(dataset):
        items = islice(stream_items(reader, dataset, 0, 0), _PROBES)
        return {f"item {position} of the {split} stream": summarise(item) for position, item in enumerate(items)}
    size = len(dataset)
    indices = _spread(size)
    samples = {f"sample {index} of the {split} split": summarise(reader.read(index, 0, index)) for index in indices}
    return {f"the length of the {split} split": size, **samples}
