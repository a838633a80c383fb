"""Finding the sample of a split that needs the most memory, and making batches of chosen samples."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from framework.contracts import Batch
from framework.data.loading.batches import SampleReader
from framework.data.loading.lengths import Lengths
from framework.data.loading.sampler import permute
from framework.data.loading.streams import is_stream, stream_items

_SECONDS = 1.0  # For reading samples whose sizes differ.
_ALIKE, _SECONDS_IF_ALIKE = 32, 0.1  # After so many of one size, or so long, all are taken to have it.
_MOST_READ, _MOST_READ_IN_ORDER = 20_000, 64


def longest_sample(reader: SampleReader, task: str | None) -> int:
    """Its index, or its position in a stream. Without a list of `lengths`, it is the longest of those that are read."""
    dataset = reader.dataset
    if is_stream(dataset):
        items = islice(stream_items(reader, dataset, 0, 0), _MOST_READ_IN_ORDER)
        return _largest((position, bytes_in(_joined(reader, [item]))) for position, item in enumerate(items))
    part, first = (dataset, 0) if task is None else (dataset.part(task), dataset.starts[task])
    lengths: Any = getattr(part, "lengths", None)
    if isinstance(lengths, Sized) and len(lengths) == len(part):
        return first + int(np.argmax(np.asarray(lengths)))
    if hasattr(part, "prefetch_from_shards"):  # A sample from anywhere may cost a download.
        order = list(range(min(len(part), _MOST_READ_IN_ORDER)))
    else:
        order = permute(np.arange(min(len(part), _MOST_READ)), len(part), 0).tolist()
    if isinstance(lengths, Lengths):
        return first + _largest((index, lengths[index]) for index in order)
    return first + _largest((index, bytes_in(batch_of(reader, [first + index]))) for index in order)


def batch_of(reader: SampleReader, indices: Sequence[int]) -> Batch:
    """Read these samples as the first epoch has them. An index may be given several times."""
    if not is_stream(reader.dataset):
        return reader.read_batch(indices, 0, indices)
    items = list(islice(stream_items(reader, reader.dataset, 0, 0), max(indices) + 1))
    return _joined(reader, [items[index % len(items)] for index in indices])


def bytes_in(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(bytes_in, value.values() if isinstance(value, Mapping) else value))
    return 0 if getattr(value, "is_sparse", False) else int(getattr(value, "nbytes", 0))


def _joined(reader: SampleReader, items: list[Any]) -> Batch:
    process: Callable[[Any], Any] = getattr(reader.dataset, "process", lambda item: item)
    return reader.join(list(map(process, items)))


def _largest(measured: Iterable[tuple[int, int]]) -> int:
    began, sizes, differ = time.monotonic(), dict[int, int](), False
    for index, size in measured:
        sizes[index], seconds = size, time.monotonic() - began
        differ |= size != next(iter(sizes.values()))
        has_seen_enough = len(sizes) >= _ALIKE or (len(sizes) > 3 and seconds > _SECONDS_IF_ALIKE)
        if seconds > _SECONDS or (has_seen_enough and not differ):
            break
    return max(sizes, key=sizes.__getitem__)
