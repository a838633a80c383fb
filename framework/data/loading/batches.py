"""Micro-batches, a rank's local batch of them, and the keyed reading of their samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from framework.contracts import Batch
from framework.data.in_memory import InMemory
from framework.data.items import as_dict
from framework.data.loading.dataset_state import DatasetState
from framework.errors import abridge
from framework.utils.seeding import Draws, SparingSeeder, key, sample_keys, seed_all

_CPU = torch.device("cpu")


class MicroBatch(NamedTuple):
    number: int  # Its place in the whole batch, whichever rank has it.
    batch: Batch
    indices: Sequence[int]  # In the dataset, or in the stream.
    filler: bool = False  # A copy of a real micro-batch, run only so that this rank joins the others' collectives.

    @property
    def task(self) -> str | None:
        return task_of(self.batch)

    @property
    def unread_ids(self) -> Any:
        """A list, or a tensor on a GPU, which the host would have to wait for."""
        ids = self.batch.get("id", self.indices)
        return ids if isinstance(ids, torch.Tensor) and not ids.is_cpu else as_list(ids)


def task_of(batch: Batch) -> str | None:
    """Return the name of the dataset of a mixture that the batch is from, or None."""
    task = batch.get("task")
    return task if isinstance(task, str) else None


def as_list(ids: Any) -> list[Any]:
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


class LocalBatch(NamedTuple):
    micro_batches: list[MicroBatch]  # As many on every rank.
    size: int  # Samples over all ranks.
    ends_epoch: bool
    images_on_device: bool = False  # They were normalised there, while the rest of each batch is still on the host.

    def for_callbacks(self) -> list[Batch]:
        batches = [micro_batch.batch for micro_batch in self.micro_batches if not micro_batch.filler]
        return [{**own, "image": own["image"].cpu()} for own in batches] if self.images_on_device else batches


def with_fillers(micro_batches: list[MicroBatch], template: MicroBatch, accumulation_steps: int) -> list[MicroBatch]:
    """A filler repeats a micro-batch of the same batch, so it uses no parameter that the batch leaves unused."""
    return micro_batches + [template._replace(filler=True)] * (accumulation_steps - len(micro_batches))


@dataclass(frozen=True)
class SampleReader:
    dataset: Any
    split: str
    seed: int
    collate: Callable[[Sequence[Any]], Any]
    whole_batches: bool = False  # The dataset's get_batch takes the place of its items and of `collate`.
    state: DatasetState = field(default_factory=DatasetState)
    precomputed: dict[str, torch.Tensor] = field(default_factory=dict)  # Further entries, with a row for each sample.
    _seeder: SparingSeeder = field(default_factory=SparingSeeder)

    def seed_for(self, *place: int | str) -> None:
        seed_all(key(self.seed, self.split, *place))

    def read(self, index: int, epoch: int, draw: int) -> Any:
        """`draw` keys the augmentation: the index itself, unless an epoch can hold a sample twice."""
        self.state.set_epoch(epoch, self.seed)
        return self._seeder.watching(lambda: self._items([index], epoch, [draw]))[0]

    def join(self, items: Sequence[Any]) -> Batch:
        return as_dict(self.collate(items))

    def read_batch(self, indices: Sequence[int], epoch: int, draws: Sequence[int]) -> Batch:
        self.state.set_epoch(epoch, self.seed)
        if not self.whole_batches:
            batch = self._seeder.watching(lambda: self.join(self._items(indices, epoch, draws)))
            more = {name: rows[list(indices)] for name, rows in self.precomputed.items()}
            return {**batch, **more} if more else batch
        device = self.dataset.device if isinstance(self.dataset, InMemory) else _CPU
        seed_all(key(self.seed, self.split, epoch, draws[0], "batch"), device)
        try:
            return as_dict(self.dataset.get_batch(indices, Draws(key(self.seed, self.split, epoch), draws, device)))
        except Exception as error:
            error.add_note(f"These were samples {abridge(indices)} of the {self.split} split.")
            raise

    def _items(self, indices: Sequence[int], epoch: int, draws: Sequence[int]) -> list[Any]:
        items, dataset, seed = [], self.dataset, self._seeder.seed
        if prefetch := getattr(type(dataset), "prefetch_from_shards", None):
            prefetch(dataset, indices)
        for index, own in zip(indices, sample_keys(key(self.seed, self.split, epoch), draws).tolist(), strict=True):
            seed(own)
            try:
                item = dataset[index]
            except Exception as error:
                error.add_note(f"This was sample {index} of the {self.split} split.")
                raise
            items.append(item)
        return items


def summarise(item: Any) -> str:
    """Enough of an item to tell it from another, in a form that does not hang on the last bits of a float."""
    if isinstance(item, Mapping):
        if "id" in item:
            return f"id {summarise(item['id'])}"
        return "{" + ", ".join(f"{name}: {summarise(value)}" for name, value in item.items()) + "}"
    if isinstance(item, torch.Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biuf"):
        values = torch.tensor(item) if isinstance(item, np.ndarray) else item
        if values.numel() == 1:
            return str(values.item())
        return f"{list(values.shape)} of norm {values.abs().double().norm():.4g}"
    if isinstance(item, list | tuple):
        return "[" + ", ".join(summarise(part) for part in item[:8]) + "]"
    return str(item)[:80] if isinstance(item, str | int | float | np.generic) else type(item).__name__
