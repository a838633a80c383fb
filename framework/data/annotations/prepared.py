"""A source's rows in an Arrow file. Ranks and loader workers map it, so a node holds it once."""

import hashlib
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framework.data.annotations.rows import AnnotatedRow
from framework.data.checks.problems import Origin
from framework.data.formats.layout import File, Layout, Stored

VERSION = 8  # It is part of a cache's name, so a new version only makes the annotations be read again.

_SCHEMA = pa.schema(
    {
        "place": pa.int64(),
        "id": pa.string(),
        "id_is_number": pa.bool_(),
        "image": pa.string(),
        "image_bytes": pa.large_binary(),
        "image_pair": pa.string(),
        "image_pair_bytes": pa.large_binary(),
        "image_pair_stored": pa.list_(pa.int64()),
        "image_id": pa.int64(),  # The same for all rows about one image.
        "text": pa.large_string(),
        "text_pair": pa.large_string(),
        "labels": pa.list_(pa.string()),
        "features": pa.string(),
        "split": pa.string(),
        "audio": pa.string(),
        "audio_bytes": pa.large_binary(),
        "video": pa.string(),
        "video_bytes": pa.large_binary(),
        "part": pa.list_(pa.float64()),
        "image_stored": pa.list_(pa.int64()),
        "audio_stored": pa.list_(pa.int64()),
        "numbers": pa.list_(pa.float64()),
        "categories": pa.list_(pa.string()),
        "cells": pa.large_string(),
    }
)
_SUBJECTS = ("video", "image", "features", "audio", "text")
_CHUNK_BYTES = 2**26

T = TypeVar("T")


def write_table(path: Path, rows: Iterable[AnnotatedRow], layout: Layout) -> None:
    def size_of(row: AnnotatedRow) -> int:
        values = row.image, row.image_pair, row.text, row.text_pair, row.audio, row.video, row.cells
        return sum(map(len, filter(None, values)))

    columns = (zip(*chunk, strict=True) for chunk in in_chunks(rows, size_of))
    write_batches(path, (as_batch(dict(zip(AnnotatedRow._fields, own, strict=True))) for own in columns), layout)


def write_with_files(path: Path, table: "PreparedTable", files: Mapping[str, Mapping[str, str]]) -> None:
    """A copy in which the paths are their files' own names, so that reading a sample seeks nothing."""

    def renamed(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns, images = dict(zip(_SCHEMA.names, batch.columns, strict=True)), batch["image"].to_pylist()
        if features := files.get("features"):
            names = batch["features"].to_pylist() if table.has("features") else images
            columns["features"] = pa.array([features.get(name) for name in names], pa.string())
        if found := files.get("image"):
            columns["image"] = pa.array([found.get(name, name) for name in images], pa.string())
            pairs = zip(images, batch["image_id"].to_pylist(), strict=True)
            columns["image_id"] = pa.array([subject_id(found[name]) if name in found else old for name, old in pairs])
        for role in files.keys() & {"image_pair", "audio", "video"}:
            columns[role] = pa.array([files[role].get(name, name) for name in batch[role].to_pylist()], pa.string())
        return pa.record_batch(list(columns.values()), _SCHEMA)

    write_batches(path, (renamed(batch) for batch in table.columns.to_batches() if len(batch)), table.layout)


def write_batches(path: Path, batches: Iterable[pa.RecordBatch], layout: Layout, schema: pa.Schema = _SCHEMA) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
        # The layout is known only now, so it travels with a last, empty batch.
        about = json.dumps(list(vars(layout).values()))
        writer.write_batch(pa.RecordBatch.from_pylist([], schema), custom_metadata={"layout": about})


def in_chunks(rows: Iterable[T], size_of: Callable[[T], int], most_rows: int = 16_384) -> Iterator[list[T]]:
    """Yield lists of rows that are small enough to hold in memory."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += size_of(row)
        if len(chunk) == most_rows or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def as_batch(given: Mapping[str, Any]) -> pa.RecordBatch:
    """`given` has a sequence for each field that the rows have. A table also gives `numbers` and `categories`."""
    ids = given["id"]
    columns = {**given, "id": list(map(str, ids)), "id_is_number": [type(value) is int for value in ids]}
    for role in given.keys() & {"image", "image_pair", "audio", "video"}:
        for ending, kind in (("", str), ("_bytes", bytes), ("_stored", Stored)):
            columns[role + ending] = [file if isinstance(file, kind) else None for file in given[role]]
    # A row is about its first input. In a table, only a path counts as that.
    source, roles = (columns, ("image", "audio")) if "numbers" in given else (given, _SUBJECTS)
    subjects = columns["id"]
    for role in reversed([role for role in roles if role in source]):
        subjects = [own or other for own, other in zip(source[role], subjects, strict=True)]
    columns["image_id"] = subject_ids(subjects)
    return pa.record_batch([_as_array(columns.get(own.name), own.type, len(ids)) for own in _SCHEMA], _SCHEMA)


def _as_array(values: Any, kind: pa.DataType, size: int) -> pa.Array:
    if values is None:
        return pa.nulls(size, kind)
    return values if isinstance(values, pa.Array) else pa.array(values, kind)


def subject_id(name: File) -> int:
    return int(subject_ids([name])[0])


def subject_ids(names: Iterable[File]) -> NDArray[np.int64]:
    digests = b"".join([hashlib.blake2b(_content(name), digest_size=8).digest() for name in names])
    return (np.frombuffer(digests, ">u8") >> np.uint64(1)).astype(np.int64)


def _content(name: File) -> bytes:
    if isinstance(name, str) and name.isalnum() and name.isascii():
        return name.encode()
    name = f"{name.size}:{name.checksum}" if isinstance(name, Stored) else name
    content = name if isinstance(name, bytes) else unicodedata.normalize("NFC", name).replace("\\", "/").encode()
    return content.removeprefix(b"./")


class PreparedTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            self.columns = reader.read_all()
            last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        origin, *rest = json.loads(last.custom_metadata["layout"])
        self.layout = Layout(Origin(*origin), *rest)
        self._by_name = {name: self.columns[name] for name in self.columns.column_names}

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedTable, (self.path,)  # A spawned loader worker maps the file too, and gets no copy.

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    def has(self, column: str) -> bool:
        return bool(self._by_name[column].null_count < len(self))

    def cell(self, column: str, row: int) -> Any:
        return self._by_name[column][row].as_py()

    def has_input(self, role: str) -> bool:
        """As a value or a path, as bytes, or in a shard."""
        return any(self.has(role + ending) for ending in ("", "_bytes", "_stored") if role + ending in self._by_name)

    def id_of(self, row: int) -> str | int:
        text: str = self.cell("id", row)
        return int(text) if self.cell("id_is_number", row) else text

    def place_of(self, row: int) -> str:
        if self.layout.origin.unit == "path":  # The rows are the files of a folder, and their ids are their paths.
            return str(Path(self.layout.origin.name, self.cell("id", row)))
        return self.layout.origin.at(self.cell("place", row))

    @cached_property
    def image_ids(self) -> NDArray[np.int64]:
        ids: NDArray[np.int64] = self._by_name["image_id"].to_numpy()
        return ids


class Split:
    """Some rows of a table, in the file's order."""

    def __init__(self, table: PreparedTable, chosen: NDArray[np.bool_] | None = None) -> None:
        self.table = table
        self._chosen = np.packbits(np.ones(len(table), bool) if chosen is None else chosen)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "_chosen": self._chosen}

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.unpackbits(self._chosen, count=len(self.table)))

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> pa.ChunkedArray:
        values = self.table.columns[name]
        return values if len(self) == len(self.table) else values.take(self.rows)

    @cached_property
    def is_labelled(self) -> bool:
        return bool(self.column("labels").null_count < len(self))
