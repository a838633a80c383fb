"""A cheap record of a run's data, by which a later start sees that the data has changed.

It goes by content and never by dates, so that data may be copied or moved.
"""

import heapq
import os
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from framework.config.run_hash import digest
from framework.errors import ConfigError
from framework.utils.files import FORMAT_VERSION, RunFolder, read_json, walk, write_json

_BLOCK = 2**16
_FILE_BLOCKS = 4096  # A file of up to 256 MiB is read whole. Of a larger one, this many blocks are.
_MEMBER_BLOCKS = 2  # A file among many is known by its first and last block.
_MEMBERS_READ, _MEMBERS_SIZED = 2000, 100_000
_THREADS = 8  # On a network file system, the time goes into waiting for each file.

Entry = dict[str, Any]


class Folder(NamedTuple):
    path: Path
    suffixes: Collection[str] = ()  # Only files with these endings count. If it is empty, all do.


class Listed(NamedTuple):
    """The files that a table names."""

    folder: Path
    names: Sequence[str]


class Summed(NamedTuple):
    """A file whose content the dataset has summed up itself."""

    name: str
    content: str


def take(files: Iterable[Any], samples: Mapping[str, str]) -> dict[str, Any]:
    """`samples` describes a few, for data whose files are unknown."""
    return {"format_version": FORMAT_VERSION, "files": [_entry(item) for item in files], "samples": dict(samples)}


def keep(folder: RunFolder, fingerprint: Mapping[str, Any]) -> None:
    write_json(folder.fingerprint, fingerprint)


def checksum(path: str) -> str:
    """Return a checksum of a file or a folder that does not depend on where it lies."""
    return digest(_entry(Path(path)) | {"path": None})


def changes_between(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What differs between two fingerprints, in words."""
    return _file_changes(before["files"], now["files"]) or [
        f"{name} had {was}, and has {now['samples'][name]}"
        for name, was in before["samples"].items()
        if now["samples"].get(name, was) != was
    ]


def refuse_changes(folder: RunFolder, now: Mapping[str, Any]) -> None:
    """A run of the first release has no fingerprint."""
    if not (before := read_json(folder.fingerprint)):
        return
    if found := changes_between(before, now):
        remedy = "checkpoint.resume=force goes on regardless; checkpoint.resume=false starts over."
        lines = [f"  {change}" for change in found[:5]]
        raise ConfigError("\n".join(["The data has changed since the checkpoint:", *lines, remedy]))


def changed_since(folder: RunFolder) -> dict[str, Entry]:
    """Return each change of the data, with what is there now. Data that has been cleared away is no change."""
    changes = {}
    for before in read_json(folder.fingerprint).get("files", []):
        if (
            "summed" not in before
            and os.path.exists(before["path"])
            and (change := _change(before, now := _entry(_subject(before))))
        ):
            changes[change] = now
    return changes


def _subject(entry: Entry) -> Any:
    path = Path(entry["path"])
    if "suffixes" in entry:
        return Folder(path, entry["suffixes"])
    return Listed(path, [name for name in entry["members"] if (path / name).exists()]) if "members" in entry else path


def _entry(subject: Any) -> Entry:
    if isinstance(subject, Summed):
        return {"path": subject.name, "content": subject.content, "summed": True}
    if isinstance(subject, Listed):
        return {"path": str(subject.folder), "members": _members(*subject)}
    if not isinstance(subject, Folder) and not os.path.isdir(subject):
        return {"path": str(subject), "content": _content(Path(subject), _FILE_BLOCKS)}
    root, suffixes = subject if isinstance(subject, Folder) else Folder(Path(subject))
    names = [
        os.path.relpath(os.path.join(folder, name), root)
        for folder, own in walk(root)
        for name in own
        if not suffixes or os.path.splitext(name)[1].lower() in suffixes
    ]
    sizes = _for_each(root, names if len(names) <= _MEMBERS_SIZED else [], 0)
    about = {"count": len(names), "content": digest([names, sizes]), "members": _members(root, names)}
    return {"path": str(root), "suffixes": sorted(suffixes), **about}


def _members(folder: Path, names: Sequence[str]) -> dict[str, str | None]:
    chosen = sorted(heapq.nsmallest(_MEMBERS_READ, names, key=lambda name: zlib.crc32(os.fsencode(name))))
    return dict(zip(map(_printable, chosen), _for_each(folder, chosen, _MEMBER_BLOCKS), strict=True))


def _for_each(folder: Path, names: Sequence[str], blocks: int) -> list[str | None]:
    def some(start: int) -> list[str | None]:
        return [_content(folder / name, blocks) for name in names[start : start + 250]]

    with ThreadPoolExecutor(_THREADS) as pool:
        return [content for part in pool.map(some, range(0, len(names), 250)) for content in part]


def _content(path: Path, blocks: int) -> str | None:
    """Its size, and a checksum of at most `blocks` blocks."""
    try:
        size, value = path.stat().st_size, 0
        if blocks and path.is_file():  # Reading a pipe would take its data.
            total = -(-size // _BLOCK)
            numbers = range(total) if total <= blocks else [n * (total - 1) // (blocks - 1) for n in range(blocks)]
            with path.open("rb") as file:
                for number in numbers:
                    value = zlib.crc32(os.pread(file.fileno(), _BLOCK, number * _BLOCK), value)
    except OSError:
        return None
    return f"{size}:{value:08x}"


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _file_changes(before: list[Entry], now: list[Entry]) -> list[str]:
    """One config lists its files in one order, wherever they lie."""
    if len(before) == len(now):
        return list(dict.fromkeys(filter(None, map(_change, before, now))))
    old, new = ({entry["path"] for entry in entries} for entries in (before, now))
    return [f"{path} is new" for path in sorted(new - old)] + [f"{path} is gone" for path in sorted(old - new)]


def _change(before: Entry, now: Entry) -> str | None:
    path, old, new = Path(now["path"]), before.get("members", {}), now.get("members", {})
    if changed := [name for name in old if new.get(name, old[name]) != old[name]]:
        return f"{path / changed[0]} has changed"
    if before.get("content") == now.get("content"):
        return None
    lists_all = "count" in before and "count" in now and max(before["count"], now["count"]) <= _MEMBERS_READ
    if lists_all and (odd := old.keys() ^ new.keys()):
        name = min(odd)
        return f"{path / name} is {'gone' if name in old else 'new'}"
    if before.get("count") != now.get("count"):
        return f"{path} had {before.get('count', 0):,} files, and has {now.get('count', 0):,}"
    return f"{path} has changed"
