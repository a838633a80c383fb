"""A split whose images and sounds lie in shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from framework.data.annotations.samples import Samples
from framework.data.formats.layout import Stored
from framework.data.processors.image_reader import ImageReader
from framework.data.shards.order import ShardOrder
from framework.data.shards.store import ShardStore
from framework.errors import DataError


@dataclass(kw_only=True)
class ShardSamples(Samples):
    store: ShardStore
    shard_order: ShardOrder

    def prefetch_from_shards(self, indices: Sequence[int]) -> None:
        if self.store.has_latency:
            places = (
                self._place(role, index) for role in self.processors.keys() & {"image", "audio"} for index in indices
            )
            self.store.prefetch(list(filter(None, places)))

    def file(self, role: str, index: int) -> Path | bytes:
        if (place := self._place(role, index)) is None:
            return super().file(role, index)
        try:
            return self.store.read(place)
        except DataError as error:
            raise DataError(f"sample {self.split.table.id_of(int(self.split.rows[index]))}: {error}") from None

    @cached_property
    def image_reader(self) -> ImageReader | None:
        """Nothing decoded is kept, so that memory does not follow the size of the data."""
        return (
            ImageReader(self.processors["image"], self.training, may_keep=False) if "image" in self.processors else None
        )

    def _place(self, role: str, index: int) -> Stored | None:
        cell = self.split.table.cell(f"{role}_stored", int(self.split.rows[index]))
        return Stored(*cell) if cell else None
