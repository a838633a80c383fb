"""A tar's samples as records, by the rules of WebDataset: a sample is the members with one name up to its first dot."""

import json
import os
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from itertools import takewhile
from typing import IO, Any

from framework.data.checks.problems import Origin, Problems
from framework.data.formats.layout import Records, Stored
from framework.data.formats.lines import MAX_ROW
from framework.data.processors.media import IMAGES, SOUNDS
from framework.data.shards.records import BAD_SHARD
from framework.utils.files import is_visible

_ROLES = {"txt": "text", "text": "text", "cls": "label"}  # These are the roles of WebDataset's endings.
_MEDIA = {"image": IMAGES, "audio": SOUNDS}
_DESCRIPTION = re.compile(r"readme|licen[cs]e|copying|notice|citation|changelog", re.IGNORECASE)
_MOST_LINKS = 16  # In a chain. More make a circle.

Sample = dict[str, Any]  # By the ending of each member's name. A member of a kind that is not read is None.


def tar_records(file: IO[bytes], shard: int, origin: Origin, problems: Problems) -> Records:
    reader = _Reader(file, shard)
    try:
        reader.read()
    except (tarfile.TarError, ValueError, RecursionError) as error:
        place = f"{origin.at(len(reader.samples))} ({reader.key})" if reader.samples else origin.name
        problems.add(BAD_SHARD, place, str(error))
        return
    yield from enumerate((_record(key, sample) for key, sample in reader.samples if _holds_data(sample)), 1)


class _Reader:
    def __init__(self, file: IO[bytes], shard: int) -> None:
        self._file, self._shard, self._size = file, shard, os.fstat(file.fileno()).st_size
        self.samples: list[tuple[str, Sample]] = []
        self.key = ""  # It is the key of the last member that was read.

    def read(self) -> None:
        """`cat` joins tars end to end, and each keeps its mark of the end."""
        start: int | None = 0
        while start is not None:
            self._file.seek(start)
            try:
                tar = tarfile.open(fileobj=self._file, mode="r:")  # noqa: SIM115
            except tarfile.TarError as error:
                raise ValueError(f"it is no tar file: {error}") from None
            with tar:
                if start and tar.offset == start:
                    raise ValueError("what follows its end is no tar file")
                self._read_archive(tar)
                if os.pread(self._file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
                    raise ValueError("the mark that ends a tar is missing")
                start = self._after_zeros(tar.offset)

    def _read_archive(self, tar: tarfile.TarFile) -> None:
        members: list[tarfile.TarInfo] = []
        cut = None
        try:
            members.extend(tar)
        except tarfile.TarError as error:  # The members before it are still read, to name the last sample.
            cut = error
        by_name = {posixpath.normpath(member.name): member for member in members}
        samples: dict[str, Sample] = {}
        for member in _visible(members):
            folder, name = posixpath.split(member.name.removeprefix("./"))
            stem, _, ending = name.partition(".")
            if not ending and not member.issym():
                continue
            self.key, ending = posixpath.join(folder, stem), ending.lower()
            if self.key not in samples:
                self.samples.append((self.key, samples.setdefault(self.key, {})))
            if ending in samples[self.key]:
                raise ValueError(f"it has {member.name} twice")
            if member.offset_data + member.size > self._size:
                raise ValueError(f"it ends inside {member.name}")
            samples[self.key][ending] = self._cell(tar, _target(member, by_name), ending)
        if cut:
            raise cut

    def _cell(self, tar: tarfile.TarFile, member: tarfile.TarInfo, ending: str) -> Any:
        kind = _suffix(ending)
        if any(kind in media.suffixes for media in _MEDIA.values()):
            return Stored(self._shard, member.offset_data, member.size, zlib.crc32(_content(tar, member)))
        if kind[1:] not in (*_ROLES, "json") or _is_description(member.name):
            return None
        try:
            if member.size > MAX_ROW:
                raise ValueError(f"it has over {MAX_ROW:,} bytes")
            text = _content(tar, member).decode("utf-8-sig")
            return json.loads(text, parse_float=str) if kind == ".json" else text.strip()
        except ValueError as error:
            raise ValueError(f"{member.name} cannot be read: {error}") from None

    def _after_zeros(self, offset: int) -> int | None:
        while block := os.pread(self._file.fileno(), 2**16, offset):
            if rest := block.lstrip(b"\0"):
                return offset + len(block) - len(rest)
            offset += len(block)
        return None


def _visible(members: list[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    """Files and links. The folder that was packed may itself lie in a hidden one."""
    files = [member for member in members if member.isfile() or member.islnk() or member.issym()]
    paths = [posixpath.normpath(member.name).split("/") for member in files]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    for member, path in zip(files, paths, strict=True):
        if all(part == ".." or is_visible(part) for part in path[shared:]):
            yield member


def _target(link: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    member: tarfile.TarInfo | None = link
    for _ in range(_MOST_LINKS):
        if member is None or member.isdir():
            break
        if member.isfile():
            return member
        start = posixpath.dirname(member.name) if member.issym() else ""
        member = by_name.get(posixpath.normpath(posixpath.join(start, member.linkname)))
    raise ValueError(f"{link.name} is a link to {link.linkname}, which is no file in it. Use tar --dereference")


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read() if file else b""


def _suffix(ending: str) -> str:
    return f".{ending.rpartition('.')[2]}"


def _is_description(name: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(posixpath.basename(name).partition(".")[0]))


def _holds_data(sample: Sample) -> bool:
    """An image in a format that is not read counts, so that its sample is reported and not dropped."""
    to_convert = {suffix for media in _MEDIA.values() for suffix in media.to_convert}
    return any(cell is not None or _suffix(ending) in to_convert for ending, cell in sample.items())


def _record(key: str, sample: Sample) -> dict[str, Any]:
    # In photo_v2.0.png and photo_v2.0.cls, the first dot is part of the name.
    if len({ending.rpartition(".")[0] for ending in sample}) == 1:
        sample = sample | {end.rpartition(".")[2]: cell for end, cell in sample.items() if not isinstance(cell, Stored)}
    fields = sample.pop("json") if isinstance(sample.get("json"), dict) else {}
    record = fields | {"id": key, "folder": posixpath.basename(posixpath.dirname(key))} | sample
    record |= {role: sample[ending] for ending, role in _ROLES.items() if ending in sample}
    for role, media in _MEDIA.items():
        files = [cell for ending, cell in sample.items() if _suffix(ending) in media.suffixes]
        if len(files) == 1:
            record[role] = files[0]
    return record
