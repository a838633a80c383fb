"""Which files a URL names, with the size and version of each."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from framework.data.remote.servers import NotFound, Remote, asking, at_once, system_of
from framework.data.remote.urls import is_web, shown
from framework.data.remote.web_folders import web_files
from framework.utils.files import is_visible


def list_files(url: str) -> list[Remote]:
    """The file itself, all files below a folder, or those that match a pattern. Hidden ones are left out."""
    if not (found := web_files(url) if is_web(url) else _stored_files(url)):
        raise NotFound(f"There is no file at {shown(url)}. Check the URL.")
    return found


def describe(urls: Sequence[str]) -> list[Remote | None]:
    """Files on one server, with None for those that are missing. A bucket tells of a whole folder at once."""

    def one(url: str) -> Remote | None:
        with suppress(NotFound):
            return Remote.of(url, asking(url, lambda system, path: system.info(path)))
        return None

    def in_folder(url: str) -> dict[str, dict[str, Any]]:
        system_of(url)[0].invalidate_cache()
        with suppress(NotFound):
            entries = asking(url, lambda system, path: system.ls(path, detail=True))
            return {f"{url}/{posixpath.basename(about['name'])}": about for about in entries}
        return {}

    if len(urls) < 2 or is_web(urls[0]):
        return at_once(one, urls)
    folders = at_once(in_folder, {posixpath.dirname(url) for url in urls})
    known = {url: about for folder in folders for url, about in folder.items()}
    return [Remote.of(url, known[url]) if url in known else None for url in urls]


def _stored_files(url: str) -> list[Remote]:
    def find(system: Any, path: str) -> dict[str, Any]:
        system.invalidate_cache()
        if any(mark in path for mark in "*?["):
            matches = dict(system.glob(path, detail=True))
        elif (about := system.info(path))["type"] == "directory":
            matches = {path: about}
        else:
            return {"": about}
        for folder in [name for name, about in matches.items() if about["type"] == "directory"]:
            matches |= system.find(folder, detail=True)
        return matches

    system, path = system_of(url)
    found, named = asking(url, find), set(path.split("/"))
    parents = {posixpath.dirname(name) for name in found if name}

    def is_data(name: str, about: dict[str, Any]) -> bool:
        """A bucket has no folders, so consoles and Hadoop mark one with an empty key."""
        if about["type"] == "directory" or name.endswith(("/", "_$folder$")) or name in parents:
            return False
        return all(part in named or is_visible(part) for part in name.split("/"))

    return [
        Remote.of(_url_beside(url, name, system, path), about)
        for name, about in sorted(found.items())
        if is_data(name, about)
    ]


def _url_beside(url: str, name: str, system: Any, path: str) -> str:
    """The path of some file systems has no host."""
    if not name or "://" in name:
        return name or url
    start = url.rstrip("/").removesuffix(path.rstrip("/"))
    return str(start + name if start != url.rstrip("/") else system.unstrip_protocol(name))
