"""From patterns, lists and URLs to the shards that they name."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from framework.data.checks.images import in_threads
from framework.data.remote.copies import joined
from framework.data.remote.servers import Remote, list_files, shown
from framework.errors import SettingError
from framework.utils.files import is_url, visible_files

MAX_SHARDS = 1_000_000
_FORMATS = {".tar": "tar", ".tgz": "tar", ".parquet": "parquet", ".jsonl": "lines", ".ndjson": "lines"}
_FORMATS |= {".json": "lines", ".csv": "lines", ".tsv": "lines"}
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")


def format_of(url: str) -> str | None:
    return _FORMATS.get(os.path.splitext(shown(url).lower().removesuffix(".gz"))[1])


def is_compressed(url: str) -> bool:
    return shown(url).lower().endswith((".gz", ".tgz"))


def list_shards(root: str, names: Sequence[str], key: str) -> list[Remote]:
    """In the order of `names`, and sorted within each."""
    places = list(islice((joined(root, own) for name in names for own in _expanded(name)), MAX_SHARDS + 1))
    if len(places) > MAX_SHARDS:
        raise SettingError(key, f"names over {MAX_SHARDS:,} shards. Join them into larger ones.")
    shards: dict[str, Remote] = {}
    listings = in_threads(len(places), lambda n: list_files(places[n]) if is_url(places[n]) else _local(places[n]))
    for place, found in zip(places, listings, strict=True):
        formats = {format_of(shard.url) for shard in found}
        # A folder of tars or Parquet often has a description beside each.
        wanted = formats & {"tar"} or formats & {"parquet"} or formats - {None}
        if not wanted:
            problem = "has no .tar, .parquet or .jsonl file" if found else "names no file"
            raise SettingError(key, f"{shown(place)} {problem}. Check it, and dataset.root.")
        shards |= {shard.url: shard for shard in found if format_of(shard.url) in wanted}
    return list(shards.values())


def _local(place: str) -> list[Remote]:
    matches = map(Path, [place] if os.path.exists(place) else sorted(glob.glob(place, recursive=True)))
    files = [file for own in matches for file in (visible_files(own) if own.is_dir() else [own])]
    return [Remote(os.path.abspath(file), (about := file.stat()).st_size, str(about.st_mtime_ns)) for file in files]


def _expanded(name: str) -> Iterator[str]:
    """{000..127} and {a,b}, as a shell and WebDataset read them."""
    if not (found := _BRACES.search(name)):
        yield name
        return
    first, last, choices = found.groups()
    numbers = (f"{number:0{len(first)}}" for number in range(int(first or 0), int(last or 0) + 1))
    for part in choices.split(",") if choices else numbers:
        yield from _expanded(name[: found.start()] + part + name[found.end() :])
