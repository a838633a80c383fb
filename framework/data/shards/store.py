"""Reading one image or sound out of a shard."""

import os
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.data.formats.layout import Stored
from framework.data.formats.records import READ_ERRORS, reason_of
from framework.data.remote.servers import Remote, asking, at_once
from framework.data.remote.urls import shown
from framework.data.shards.cache import ShardCache
from framework.data.shards.listing import format_of, is_compressed
from framework.errors import DataError, WriteError
from framework.utils.files import is_url


class ShardStore:
    """Of a remote tar, only the bytes that are asked for are fetched. Parquet is decoded a row group at a time."""

    def __init__(self, shards: Sequence[Remote], cache: ShardCache, rows_kept: int, groups_kept: int) -> None:
        self._shards, self._cache, self._rows_kept, self._groups_kept = shards, cache, rows_kept, groups_kept
        self._formats = [format_of(shard.url) for shard in shards]
        self._by_range = [
            kind == "tar" and is_url(shard.url) and not is_compressed(shard.url)
            for shard, kind in zip(shards, self._formats, strict=True)
        ]
        self._groups: OrderedDict[tuple[int, int, int], Any] = OrderedDict()  # By shard, column and first row.
        self._rows = 0
        self.has_latency = any(self._by_range)
        self._fetched: dict[Stored, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": OrderedDict(), "_rows": 0, "_fetched": {}}

    def prefetch(self, places: Sequence[Stored]) -> None:
        """A micro-batch's requests wait for the server together."""
        remote = [place for place in places if self._by_range[place.shard]]
        self._fetched = dict(zip(remote, at_once(self._range, remote), strict=True))

    def read(self, place: Stored) -> bytes:
        if self._by_range[place.shard]:
            return self._fetched.get(place) or self._range(place)
        shard = self._shards[place.shard]
        try:
            content = self._cell(place) if self._formats[place.shard] == "parquet" else self._member(place)
        except WriteError:
            raise
        except (*READ_ERRORS, IndexError) as error:
            raise DataError(f"{shown(shard.url)} cannot be read: {reason_of(error)}. Copy it again.") from None
        if zlib.crc32(content) != place.checksum:
            raise DataError(f"{shown(shard.url)} has changed or been cut since it was indexed. Start again.")
        return content

    def _member(self, place: Stored) -> bytes:
        with self._cache.whole(self._shards[place.shard]) as file:
            return os.pread(file.fileno(), place.size, place.offset)

    def _range(self, place: Stored) -> bytes:
        shard, end = self._shards[place.shard], place.offset + place.size

        def is_right(content: bytes) -> bool:
            return len(content) == place.size and zlib.crc32(content) == place.checksum

        def fetch(system: Any, path: str) -> bytes:
            given: bytes = system.cat_file(path, start=place.offset, end=end)
            is_whole = len(given) == shard.size  # A server may ignore ranges.
            if not is_right(content := given[place.offset : end] if is_whole else given):
                raise OSError("a sample's bytes are not those that were indexed")
            self._cache.keep(shard, 0 if is_whole else place.offset, given)
            return content

        cached = self._cache.part(shard, place.offset, place.size, is_right)
        return asking(shard.url, fetch) if cached is None else cached

    def _cell(self, place: Stored) -> bytes:
        for key, values in reversed(self._groups.items()):
            if key[:2] == (place.shard, place.size) and 0 <= place.offset - key[2] < len(values):
                break
        else:
            key, values = self._decode_group(place)
            self._groups[key], self._rows = values, self._rows + len(values)
            while self._rows > self._rows_kept and len(self._groups) > self._groups_kept:
                self._rows -= len(self._groups.popitem(last=False)[1])
        self._groups.move_to_end(key)
        cell = values[place.offset - key[2]].as_py()
        return bytes(cell["bytes"] if isinstance(cell, dict) else cell)

    def _decode_group(self, place: Stored) -> tuple[tuple[int, int, int], Any]:
        from pyarrow.parquet import ParquetFile

        with self._cache.whole(self._shards[place.shard]) as raw:
            file = ParquetFile(raw)
            starts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])
            group = int(np.searchsorted(starts, place.offset, "right")) - 1
            values = file.read_row_group(group, [file.schema_arrow.names[place.size]], use_threads=False).column(0)
        return (place.shard, place.size, int(starts[group])), values
