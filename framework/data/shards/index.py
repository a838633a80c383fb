"""One pass over a split's shards, which makes the rows of its table."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os import fstat
from typing import Any

from framework.data.annotations.checks import sound_problem
from framework.data.annotations.columns import Columns
from framework.data.annotations.rows import AnnotatedRow
from framework.data.checks.images import image_problem
from framework.data.checks.problems import PLACES_A_PART, Kind, Origin, Problems
from framework.data.formats.layout import Layout, Records, Stored
from framework.data.formats.lines import LongLine
from framework.data.formats.records import READ_ERRORS, reason_of, with_class_names
from framework.data.remote.servers import Remote
from framework.data.remote.urls import shown
from framework.data.shards.cache import ShardCache
from framework.data.shards.listing import format_of
from framework.data.shards.records import BAD_SHARD, line_records, parquet_records
from framework.data.shards.store import ShardStore
from framework.data.shards.tars import tar_records
from framework.errors import WriteError, abridge
from framework.utils.console import log

SEVERAL_FILES = Kind(
    "Samples with several images or sounds",
    "Name one, as in dataset.columns.image=left.png. In a tar, a sample's name ends at its first dot.",
)
_UNITS = {"tar": "sample", "parquet": "row", "lines": "line"}


@dataclass
class Indexer:
    shards: Sequence[Remote]
    cache: ShardCache
    store: ShardStore
    columns: Columns
    inputs: Collection[str]

    def rows(self, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        parts = [(shown(shard.url), _UNITS[str(format_of(shard.url))]) for shard in self.shards]
        layout.origin = Origin(layout.origin.name, parts=parts)
        return self.columns.rows(self._records(layout, problems), layout, problems, self._checked)

    def _records(self, layout: Layout, problems: Problems) -> Records:
        for number, shard in enumerate(self.shards):
            origin, rows, size, checksum = Origin(*layout.origin.parts[number]), 0, 0, 0
            try:
                with self.cache.whole(shard) as file:
                    size = fstat(file.fileno()).st_size
                    for place, record in self._records_of(file, number, origin, problems):
                        self._refuse_several_images(record, origin.at(place), problems)
                        rows, checksum = rows + 1, zlib.crc32(ascii(record).encode(), checksum)
                        yield number * PLACES_A_PART + place, record
            except WriteError:
                raise
            except (*READ_ERRORS, LongLine) as error:
                problems.add(BAD_SHARD, origin.at(rows + 1 if rows else None), reason_of(error))
            layout.shards.append([rows, size, checksum])
            if (number + 1) % max(100, len(self.shards) // 20) == 0:
                log.info(f"Indexed {number + 1:,} of {len(self.shards):,} shards.")

    def _records_of(self, file: Any, number: int, origin: Origin, problems: Problems) -> Records:
        if (kind := format_of(self.shards[number].url)) == "tar":
            return tar_records(file, number, origin, problems)
        if kind == "parquet":
            return with_class_names(parquet_records(file, number), file)
        return line_records(file, origin.name, self.columns.score, problems)

    def _refuse_several_images(self, record: dict[str, Any], place: str, problems: Problems) -> None:
        files = [name for name, cell in record.items() if isinstance(cell, Stored)]
        if len(files) < 2 or "image" in record or "audio" in record or self.inputs == ["text"]:
            return
        if not self.columns.find(record).keys() & {"image", "audio"}:
            problems.add(SEVERAL_FILES, place, f"it has {abridge(files, 4)}")

    def _checked(self, row: AnnotatedRow, record: Any) -> AnnotatedRow:
        checks: dict[str, Any] = {"image": image_problem, "audio": partial(sound_problem, part=row.part)}
        for role, problem in checks.items():
            place = getattr(row, role)
            if (
                role in self.inputs
                and isinstance(place, Stored)
                and (reason := problem(partial(self.store.read, place)))
            ):
                raise ValueError(f"the {role} of {row.id} cannot be read: {reason}")
        return row
