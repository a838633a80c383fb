"""A shard's samples as records. An image or a sound is left where it is, and the record says where."""

import json
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.processors import audio_io, image_io
from framework.data.tables.delimited import HeaderScore
from framework.data.tables.lines import MAX_ROW
from framework.data.tables.records import text_records
from framework.data.tables.rows import Layout, Records, Stored

BAD_SHARD = Kind("Shards that are cut short or damaged", "Copy or write them again, or leave them out.")
_ROLES = {"txt": "text", "text": "text", "cls": "label"}  # Of WebDataset's endings.


def tar_records(file: IO[bytes], shard: int, origin: Origin, problems: Problems) -> Records:
    """A sample's members have one name up to its first dot, and need not lie together."""
    samples: dict[str, dict[str, Any]] = {}
    key, size = None, os.fstat(file.fileno()).st_size
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                folder, name = posixpath.split(member.name.removeprefix("./"))
                stem, _, ending = name.partition(".")
                if not (member.isfile() or member.islnk()) or not stem or not ending or folder.startswith("__MACOSX"):
                    continue
                sample = samples.setdefault(key := posixpath.join(folder, stem), {})
                if (ending := ending.lower()) in sample:
                    raise ValueError(f"it has {member.name} twice")
                if member.offset_data + member.size > size:
                    raise ValueError(f"it ends inside {member.name}")
                sample[ending] = _cell(tar, member, ending, shard)
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("the mark that ends a tar is missing")
    except (tarfile.TarError, ValueError, KeyError, RecursionError) as error:
        place = f"{origin.at(len(samples))} ({key})" if key else origin.name
        problems.add(BAD_SHARD, place, str(error) if key else f"it is no tar file: {error}")
        return
    for number, (key, sample) in enumerate(samples.items(), 1):
        yield number, _record(key, sample)


def _cell(tar: tarfile.TarFile, member: tarfile.TarInfo, ending: str, shard: int) -> Any:
    kind = f".{ending.rpartition('.')[2]}"
    if kind in image_io.SUFFIXES or kind in audio_io.SUFFIXES:
        member = tar.getmember(member.linkname) if member.islnk() else member
        return Stored(shard, member.offset_data, member.size, zlib.crc32(_content(tar, member)))
    if kind[1:] not in (*_ROLES, "json"):
        return None
    try:
        if member.size > MAX_ROW:
            raise ValueError(f"it has over {MAX_ROW:,} bytes")
        text = _content(tar, member).decode("utf-8-sig")
        return json.loads(text, parse_float=str) if kind == ".json" else text.strip()
    except ValueError as error:
        raise ValueError(f"{member.name} cannot be read: {error}") from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read() if file else b""


def _record(key: str, sample: dict[str, Any]) -> dict[str, Any]:
    fields = sample.pop("json") if isinstance(sample.get("json"), dict) else {}
    record = fields | {"id": key, "folder": posixpath.basename(posixpath.dirname(key))} | sample
    record |= {role: sample[ending] for ending, role in _ROLES.items() if ending in sample}
    for role, suffixes in (("image", image_io.SUFFIXES), ("audio", audio_io.SUFFIXES)):
        files = [cell for ending, cell in sample.items() if f".{ending.rpartition('.')[2]}" in suffixes]
        record |= {role: files[0]} if len(files) == 1 else {}
    return record


def parquet_records(file: IO[bytes], shard: int) -> Records:
    from pyarrow.parquet import ParquetFile

    def rows() -> Iterator[dict[str, Any]]:
        for batch in ParquetFile(file).iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()

    for row, record in enumerate(rows()):
        for column, (name, cell) in enumerate(record.items()):
            if isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                record[name] = Stored(shard, row, column, zlib.crc32(content))
        yield row + 1, record


def line_records(file: IO[bytes], name: str, score: HeaderScore, problems: Problems) -> Records:
    kind = Path(name.lower().removesuffix(".gz")).suffix
    with open(file.fileno(), encoding="utf-8-sig", closefd=False) as text:
        yield from text_records(text, kind, score, None, Layout(Origin(name)), problems)
