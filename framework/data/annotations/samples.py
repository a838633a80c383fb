"""A split's rows as items."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.utils.data import Dataset

from framework.data.annotations.checks import label_counts
from framework.data.annotations.prepared import Split
from framework.data.items import ignores_pixels
from framework.data.loading.lengths import Lengths
from framework.data.processors.audio import AudioProcessor
from framework.data.processors.audio_io import Part
from framework.data.processors.base import Processor
from framework.data.processors.image_reader import ImageReader
from framework.data.processors.text import TextProcessor
from framework.data.processors.video import VideoProcessor
from framework.data.processors.video_io import sound_track
from framework.errors import DataError
from framework.targets.classes import OneClass
from framework.targets.regression import RealValues

MATCH_CLASSES = ["mismatch", "match"]


@dataclass
class Samples(Dataset[dict[str, Any]]):
    split: Split
    folders: Mapping[str, Path]  # By role.
    processors: Mapping[str, Processor]
    kind: OneClass | RealValues | None
    mismatch: float
    training: bool
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # Further entries, with a row for each sample.

    def __len__(self) -> int:
        return len(self.split)

    @ignores_pixels
    def __getitem__(self, index: int) -> dict[str, Any]:
        table, row = self.split.table, int(self.split.rows[index])
        item: dict[str, Any] = {"id": table.id_of(row), "image_id": table.cell("image_id", row)}
        described = self._other_than(row) if self.mismatch and torch.rand(()) < self.mismatch else row
        if self.mismatch:
            item["targets"] = int(described == row)
        elif self.kind:
            item["targets"] = self.kind.encode(table.cell("labels", row))
        if self._second_reader:
            with torch.random.fork_rng(devices=[]):  # Both images get the same crop and flip.
                item["image_pair"] = self._second_reader(self.file("image_pair", index), item["id"], int)["image"]
        if self.image_reader:
            item |= self.image_reader(*self.image_source(index), lambda: self._image_slot(item["image_id"]))
        if process := self.processors.get("features"):
            item |= process(self.folders["features"] / table.cell("features", row))
        if process := self.processors.get("text"):
            item |= process(self.text_of(described))
        if isinstance(listen := self.processors.get("audio"), AudioProcessor):
            item |= listen(self.sound(index), self.training, item["id"])
        if isinstance(watch := self.processors.get("video"), VideoProcessor):
            item |= watch(self.clip(index), self.training, item["id"])
        return item | {name: values[index] for name, values in self.columns.items()} if self.columns else item

    @cached_property
    def image_reader(self) -> ImageReader | None:
        return ImageReader(self.processors["image"], self.training) if "image" in self.processors else None

    @cached_property
    def _second_reader(self) -> ImageReader | None:
        has_two = "image" in self.processors and self.split.table.has_input("image_pair")
        return ImageReader(self.processors["image"], self.training, may_keep=False) if has_two else None

    def text_of(self, row: int) -> Any:
        """Return the text of a row of the table, or both texts if the processor takes pairs."""
        text = self.split.table.cell("text", row)
        has_pair = getattr(self.processors["text"], "pairs", False)
        return (text, self.split.table.cell("text_pair", row)) if has_pair else text

    def image_source(self, index: int) -> tuple[Path | bytes, object]:
        return self.file("image", index), self.split.table.id_of(int(self.split.rows[index]))

    def sound(self, index: int) -> Path | bytes | Part:
        if "video" in self.processors and not self.split.table.has_input("audio"):
            return sound_track(self.clip(index))
        file, part = self.file("audio", index), self.split.table.cell("part", int(self.split.rows[index]))
        return Part(file, *part) if part else file

    def clip(self, index: int) -> Part:
        return Part(self.file("video", index), *self.split.table.cell("part", int(self.split.rows[index])) or ())

    def file(self, role: str, index: int) -> Path | bytes:
        table, row = self.split.table, int(self.split.rows[index])
        name = table.cell(role, row)
        file: Path | bytes = self.folders[role] / name if name else table.cell(f"{role}_bytes", row)
        return file

    @property
    def distinct_images(self) -> int:
        return len(self._image_ids)

    @cached_property
    def _image_ids(self) -> Any:
        return np.unique(self.split.table.image_ids[self.split.rows])

    def _image_slot(self, image_id: int) -> int:
        return int(np.searchsorted(self._image_ids, image_id))

    @property
    def fixed_inputs(self) -> set[str]:
        """Name the inputs that are the same in every epoch."""
        text = self.processors.get("text")
        is_fixed = {
            "image": self.image_reader and self.image_reader.is_fixed and not self._second_reader,
            "text": type(text) is TextProcessor and not text.mask_probability and not self.mismatch,
        }
        return {name for name, holds in is_fixed.items() if holds}

    @property
    def targets(self) -> Any:
        """Give each sample's class, so that `training.sampling=balanced` need not read every image."""
        if self.mismatch or not isinstance(self.kind, OneClass) or self.kind.role != "label":
            return ()
        return pc.index_in(pc.list_flatten(self.split.column("labels")), pa.array(self.kind.classes)).to_numpy()

    @property
    def all_real_targets(self) -> Any:
        """(samples, targets), without reading any input."""
        if isinstance(self.kind, RealValues):
            return pc.list_flatten(self.split.column("labels")).cast(pa.float64()).to_numpy().reshape(len(self), -1)
        return None

    @property
    def lengths(self) -> Lengths | None:
        """Give the length of each sample's text, for `training.sort_by_length`."""
        if not isinstance(text := self.processors.get("text"), TextProcessor):
            return None
        return Lengths(lambda index: text.length(self.text_of(int(self.split.rows[index]))))

    @property
    def samples_by_class(self) -> list[int]:
        if not isinstance(self.kind, OneClass) or self.kind.role == "answers":
            return []
        counts = label_counts(self.split)
        return [counts.get(name, 0) for name in self.kind.classes]

    def _other_than(self, row: int) -> int:
        """A row of this split about another image."""
        rows, image_ids = self.split.rows, self.split.table.image_ids
        if image_ids[other := rows[int(torch.randint(len(rows), ()))]] == image_ids[row]:
            if not len(others := np.flatnonzero(image_ids[rows] != image_ids[row])):
                raise DataError(
                    f"dataset.mismatch: a split of {self.split.table.layout.origin.name} has one image only."
                )
            other = rows[others[int(torch.randint(len(others), ()))]]
        return int(other)
