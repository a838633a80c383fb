"""From patterns, lists and URLs to the shards that they name."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from framework.data.patterns import matching_files
from framework.data.remote.listing import list_files
from framework.data.remote.servers import Remote, at_once, with_version
from framework.data.remote.urls import identity, joined, shown
from framework.errors import SettingError, abridge
from framework.utils.console import log
from framework.utils.files import is_url

MAX_SHARDS = 1_000_000
_FORMATS = {".tar": "tar", ".tgz": "tar", ".parquet": "parquet", ".jsonl": "lines", ".ndjson": "lines"}
_FORMATS |= {".json": "lines", ".csv": "lines", ".tsv": "lines"}
_OTHER_PACKINGS = (".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip")
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")


def format_of(url: str) -> str | None:
    return _FORMATS.get(os.path.splitext(shown(url).lower().removesuffix(".gz"))[1])


def is_compressed(url: str) -> bool:
    return shown(url).lower().endswith((".gz", ".tgz"))


def identity_of(shard: Remote) -> tuple[str, ...]:
    """The same for every name of one shard, and free of secrets."""
    return tuple(identity(shard.url)) if is_url(shard.url) else (os.path.realpath(shard.url),)


def places_of(root: str, names: Sequence[str], key: str) -> list[str]:
    """The paths, URLs and patterns that `names` stand for, once their braces are expanded."""
    places = list(islice((joined(root, own) for name in names for own in _expanded(name)), MAX_SHARDS + 1))
    if len(places) > MAX_SHARDS:
        raise SettingError(key, f"names over {MAX_SHARDS:,} shards. Join them into larger ones.")
    return places


def list_shards(places: Sequence[str], key: str) -> list[tuple[int, Remote]]:
    """List the shards with the numbers of their places, in the order of `places` and sorted within each."""
    urls = list(filter(is_url, places))
    listings = dict(zip(urls, at_once(list_files, urls), strict=True))
    numbers: dict[Remote, int] = {}
    for number, place in enumerate(places):
        found = listings[place] if is_url(place) else _local(place)
        numbers |= dict.fromkeys(_shards_among(found, place, key), number)
    if not (unversioned := [shard for shard in numbers if not shard.version]):
        return [(number, shard) for shard, number in numbers.items()]
    log.info(f"{shown(unversioned[0].url)} has no ETag or date, so each start reads such shards whole.")
    return list(zip(numbers.values(), at_once(with_version, numbers), strict=True))


def _shards_among(found: list[Remote], place: str, key: str) -> list[Remote]:
    """A folder of tars or Parquet often has a description of itself, or one beside each shard."""
    names = {shard: shown(shard.url) for shard in found}
    formats = {format_of(shard.url) for shard in found}
    wanted = formats & {"tar"} or formats & {"parquet"} or formats - {None}
    if not wanted:
        problem = "has no .tar, .parquet or .jsonl file" if found else "names no file"
        raise SettingError(key, f"{shown(place)} {problem}. Check it, and dataset.root.")
    shards = [shard for shard in found if format_of(shard.url) in wanted]
    stems = {_stem(names[shard]) for shard in shards}
    others = [
        os.path.basename(name)
        for name in names.values()
        if _stem(name) not in stems
        and not name.lower().endswith(".json")
        and (format_of(name) or (name.lower().endswith(_OTHER_PACKINGS) and format_of(os.path.splitext(name)[0])))
    ]
    if others:
        raise SettingError(
            key,
            f"{shown(place)} has {abridge(others, 3)} beside shards such as {os.path.basename(names[shards[0]])}.\n"
            "Name what to read, with a pattern for each format. Of packed files, only gzip is read.",
        )
    return shards


def _stem(name: str) -> str:
    return re.sub(r"\.\w+(\.(gz|zstd?|xz|bz2|lz4|zip))?$", "", name, flags=re.IGNORECASE)


def _local(place: str) -> list[Remote]:
    return [
        Remote(os.path.abspath(file), (about := file.stat()).st_size, str(about.st_mtime_ns))
        for file in matching_files(place)
    ]


def _expanded(name: str) -> Iterator[str]:
    """{000..127} and {a,b}, as a shell and WebDataset read them."""
    if not (found := _BRACES.search(name)):
        yield name
        return
    first, last, choices = found.groups()
    for part in choices.split(",") if choices else _numbers(first, last):
        yield from _expanded(name[: found.start()] + part + name[found.end() :])


def _numbers(first: str, last: str) -> Iterator[str]:
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width, step = max(len(first), len(last)) if is_padded else 1, 1 if int(first) <= int(last) else -1
    return (f"{number:0{width}}" for number in range(int(first), int(last) + step, step))
