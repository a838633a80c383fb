"""Local copies of a dataset's remote files. Its reader then knows nothing of URLs.

A copy lies at `copies-of-urls/PROTOCOL/HOST/PATH`. Where the URL has a user or a query, their hash is added to HOST.
"""

import filecmp
import glob
import json
import os
import posixpath
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import quote, unquote

from framework.config.run_hash import full_digest
from framework.data.remote.listing import describe, list_files
from framework.data.remote.servers import NotFound, Remote, at_once, download
from framework.data.remote.urls import identity, is_web, joined, refuse_lookalikes, shown, with_access_of
from framework.errors import DataError
from framework.utils.console import log
from framework.utils.files import is_url, naming_full_disk, replacing, visible_files

_FOLDER = "copies-of-urls"
_FORMAT = re.compile(r"(?:^|&)(?:format|output)=(csv|tsv|jsonl?|parquet|xlsx|txt)(?:&|$)")  # As in a sheet's export.
# The folder of a server's copies -> a URL on that server. A login or a signature may be kept only in memory.
_servers: dict[Path, str] = {}


class _Unchanged(Exception):
    pass


def local_path(data_dir: str | None, root: str, name: str = "") -> Path:
    if not is_url(place := joined(root, name)):
        return Path(place)
    if data_dir is None:
        raise ValueError(f"{shown(place)} needs a data_dir for its copy.")
    bare, *choice = identity(place)
    protocol, _, rest = bare.partition("://")
    host, _, below = posixpath.normpath("/" + (unquote(rest) if is_web(place) else rest)).lstrip("/").partition("/")
    server = Path(data_dir, _FOLDER, protocol, f"{host}-{full_digest(choice)[:16]}" if any(choice) else host)
    _servers[server] = with_access_of(place, f"{protocol}://{'/' if rest.startswith('/') else ''}{host}/")
    if below and not posixpath.splitext(below)[1] and (kind := _FORMAT.search(choice[1])):
        below += f".{kind[1]}"
    return server / below


def fetch(data_dir: str | None, root: str, *names: str) -> None:
    """Bring the copies of files, folders or patterns up to date: of `root` itself, if there are no `names`."""
    urls = [place for name in names or [""] if is_url(place := joined(root, name))]
    if data_dir is None:
        return
    refuse_lookalikes(urls)
    fetched: dict[Path, Remote] = {}
    for url in dict.fromkeys(urls):
        remotes = {local_path(data_dir, remote.url): remote for remote in list_files(url)}
        for path in set(_present(local_path(data_dir, url))) - remotes.keys():
            path.unlink()
        _update(remotes, shown(url))
        fetched |= remotes
    for path, remote in fetched.items():
        if not path.is_file():
            raise DataError(
                f"{shown(remote.url)} is a file, and also the folder of another, or lies in such a one. Download "
                "them, and name their paths."
            )


def fetch_named(folder: Path, name: str) -> bool:
    """A file that a table names, if `folder` is a copy. Return whether it is here now."""
    if not (found := _source_of(folder, name)) or not (remote := describe([found[1]])[0]):
        return False
    try:
        _copy(found[0], remote)
    except NotFound:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / name).exists()


def refresh_named(folder: Path, names: Iterable[str]) -> bool:
    """Bring the files that a table names up to date, if `folder` is a copy. Return whether any has changed."""
    if not _server_of(folder):
        return False
    sources = dict(filter(None, (_source_of(folder, name) for name in names)))
    before = list(map(_date_of, sources))
    remotes = dict(zip(sources, describe(list(sources.values())), strict=True))
    for path, remote in remotes.items():
        if remote is None and os.path.isfile(path):
            path.unlink()
    _update({path: remote for path, remote in remotes.items() if remote}, "those that the table names")
    return before != list(map(_date_of, sources))


def _date_of(path: Path) -> int | None:
    return path.stat().st_mtime_ns if os.path.isfile(path) else None


def _server_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if folder in _servers), None)


def _source_of(folder: Path, name: str) -> tuple[Path, str] | None:
    """The copy and the URL of a file that is named from `folder`."""
    if not (server := _server_of(folder)) or name.startswith("/"):
        return None
    # No name can lead to another host.
    below = posixpath.normpath("/".join(["", *folder.relative_to(server).parts, name]))[1:]
    return server / below, joined(_servers[server], quote(below) if is_web(_servers[server]) else below)


def _present(path: Path) -> list[Path]:
    """What a reader would find at the copy of a folder or a pattern."""
    server = _server_of(path)
    assert server is not None
    if os.path.exists(path):
        return visible_files(path)
    matches = glob.glob(str(path.relative_to(server)), root_dir=server, recursive=True)
    return [file for name in matches for file in visible_files(server / name) or [server / name] if file.is_file()]


def _update(remotes: dict[Path, Remote], name: str) -> None:
    if stale := [path for path, remote in remotes.items() if not _is_current(path, remote)]:
        files = "1 file" if len(stale) == 1 else f"{len(stale):,} files"
        log.info(f"Copying {files} of {name} to {_server_of(stale[0])}")
        for path in stale:
            _clear_the_way(path)
        at_once(lambda path: _copy(path, remotes[path]), stale)


def _is_current(path: Path, remote: Remote) -> bool:
    """Without a version, an edit may keep the size, so only the content tells."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return bool(remote.version) and _record_of(path).read_text() == _version(path, remote)
    return False


def _clear_the_way(path: Path) -> None:
    """What was a file on the server may now be a folder, or the reverse."""
    if path.is_dir():
        shutil.rmtree(path)
    for folder in filter(Path.is_file, takewhile(lambda own: own not in _servers, path.parents)):
        folder.unlink()


def _copy(path: Path, remote: Remote) -> None:
    with suppress(_Unchanged), replacing(path) as partial:
        with partial.open("wb") as file:
            download(remote, file)
        if path.exists() and filecmp.cmp(path, partial, shallow=False):
            raise _Unchanged  # The copy keeps its date, and so what was prepared from it stays valid.
    with naming_full_disk(record := _record_of(path)):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(_version(path, remote))  # Half of one matches nothing, and only costs a download.


def _record_of(path: Path) -> Path:
    server = _server_of(path)
    assert server is not None
    name = full_digest(path.relative_to(server.parents[1]).parts)
    return server.parents[1] / ".versions" / name[:2] / name[2:24]


def _version(path: Path, remote: Remote) -> str:
    about = path.stat()
    return json.dumps([remote.size, remote.version, about.st_size, about.st_mtime_ns])
