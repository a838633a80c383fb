"""Images that leave the loader workers as bytes, and are normalised on the device.

As floats, a batch of photographs is four times as large, and each copy on its way costs a core as much again: into the
batch, into pinned memory, and to the GPU. Whatever takes batches from the loader still gets the floats.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import torch

from framework.contracts import Batch
from framework.data.loading.batches import LocalBatch, SampleReader
from framework.data.loading.loaders import DataLoader, Position
from framework.data.loading.mixing import CutMix, MixUp
from framework.data.loading.streams import is_stream
from framework.data.loading.transforms import BatchTransforms
from framework.data.processors.image import normalised
from framework.data.processors.image_reader import ImageReader
from framework.utils import devices

_POSTPONED = "postponed transforms"


def can_stay_bytes(reader: SampleReader, transforms: BatchTransforms | None) -> bool:
    """Images cannot stay bytes if a user's dataset, `collate` or batch transform would meet them first."""
    methods = getattr(type(reader.dataset), "__getitem__", None), reader.collate
    if not all(getattr(method, "ignores_pixels", False) for method in methods):
        return False
    images = getattr(reader.dataset, "image_reader", None)
    only_mixes = not transforms or all(type(own) in (MixUp, CutMix) for own in transforms.named.values())
    return only_mixes and isinstance(images, ImageReader) and images.has_bytes and not is_stream(reader.dataset)


class ByteReader(SampleReader):
    def read_batch(self, indices: Sequence[int], epoch: int, draws: Sequence[int]) -> Batch:
        with self.dataset.image_reader.giving_bytes():
            return super().read_batch(indices, epoch, draws)


def postpone(batch: Batch, previous: Callable[[], Batch], update: tuple[int, ...], number: int) -> Batch:
    """Takes the place of the batch transforms in a loader worker, and keeps their arguments for the device."""
    return {**batch, _POSTPONED: (previous(), update, number)}


class NormalisingLoader:
    """Wraps a loader that reads with a `ByteReader`."""

    def __init__(
        self, loader: DataLoader, images: ImageReader, transforms: BatchTransforms | None, device: torch.device
    ) -> None:
        self._loader, self._transforms = loader, transforms
        self._device = devices.CPU if device.type == "xla" else device  # It would compile each rectangle of CutMix.
        self._statistics = [devices.send(values, self._device) for values in images.processor.statistics]
        self.updates_per_epoch = loader.updates_per_epoch

    def local_batches(self, start: Position, epochs: int | None) -> Generator[LocalBatch, None, None]:
        return self._finished(self._loader.local_batches(start, epochs))

    def first_epoch_forever(self) -> Generator[LocalBatch, None, None]:
        return self._finished(self._loader.first_epoch_forever())

    def _finished(self, local_batches: Generator[LocalBatch, None, None]) -> Generator[LocalBatch, None, None]:
        with closing(local_batches):
            yield from map(self._finish, local_batches)

    def _finish(self, local_batch: LocalBatch) -> LocalBatch:
        finished = [own._replace(batch=self._transformed(own.batch)) for own in local_batch.micro_batches]
        return local_batch._replace(micro_batches=finished, images_on_device=self._device.type != "cpu")

    def _transformed(self, batch: Batch) -> Batch:
        own = self._normalised(batch)
        if not self._transforms:
            return own
        previous, update, number = own.pop(_POSTPONED)
        return self._transforms(own, lambda: self._normalised(previous), tuple(update), number)

    def _normalised(self, batch: Batch) -> dict[Any, Any]:
        return {**batch, "image": normalised(devices.move(batch["image"], self._device), *self._statistics)}
