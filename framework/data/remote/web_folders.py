"""The files that a web server's index pages list.

fsspec's own listing passes over a folder that fails, gives no file's version, and takes the links that sort a page for
files.
"""

import re
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from framework.data.remote.servers import NotFound, Remote, asking, at_once
from framework.data.remote.urls import shown, with_access_of
from framework.errors import DataError
from framework.utils.files import is_visible
from framework.utils.imports import optional

_DEEPEST = 20  # A link to a folder's own parent would make the listing endless.


def web_files(url: str) -> list[Remote]:
    """The file itself, all files below a folder, or those that match a pattern."""
    bare = shown(url)
    if not (mark := re.compile(r"[*\[]").search(bare, (bare + "/").index("/", len("https://")))):
        about = _about(url)
        if about.get("mimetype") != "text/html":
            return [Remote.of(url, about)]
        if found := _below(url, bare.rstrip("/") + "/", None):
            return found
        raise NotFound(f"{bare} is a web page that lists no files. Name the raw file, with any login that it needs.")
    return _below(url, bare[: bare.rindex("/", 0, mark.start()) + 1], unquote(bare).rstrip("/"))


def _below(url: str, top: str, pattern: str | None) -> list[Remote]:
    """The files under the folder `top`. `url` has the login and the query that every request needs."""
    glob_translate = optional("fsspec").utils.glob_translate
    # A pattern that matches a folder takes all that is in it.
    is_wanted = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}" if pattern else "").match
    levels = pattern.count("/") - top.count("/") + 1 if pattern and "**" not in pattern else _DEEPEST + 1
    folders, files, level = [top], [], 0
    while folders:
        if (level := level + 1) > _DEEPEST:
            raise DataError(f"{folders[0]} lies over {_DEEPEST} folders deep. Remove the link that leads in a circle.")
        pages = at_once(lambda folder: _links(with_access_of(url, folder)), folders)
        links = sorted({link for page in pages for link in page})
        folders = [link for link in links if link.endswith("/") and (level < levels or is_wanted(unquote(link)))]
        names = [link for link in links if not link.endswith("/") and is_wanted(unquote(link))]
        urls = [with_access_of(url, name) for name in names]
        for own, about in zip(urls, at_once(_about, urls), strict=True):
            if about.get("mimetype") == "text/html" and shown(about.get("url", "")).endswith("/"):
                folders.append(shown(own) + "/")  # Its link lacked the slash, and the server has added it.
            else:
                files.append(Remote.of(own, about))
    return sorted(set(files), key=lambda file: shown(file.url))


def _about(url: str) -> dict[str, Any]:
    return dict(asking(url, lambda system, path: system.info(path)))


def _links(url: str) -> list[str]:
    """Return the links of a folder's page that lead to something visible inside it."""
    page, folder = _Page(), shown(url)
    page.feed(asking(url, lambda system, path: system.cat_file(path)).decode(errors="replace"))
    links = []
    for target in page.targets:
        link = shown(urldefrag(urljoin(folder, target.partition("?")[0])).url)
        # Behind a proxy, a server may know itself by the other protocol.
        parts, own = (text.partition("://")[2].split("/") for text in (link, folder.removesuffix("/")))
        rest = parts[len(own) :]
        is_inside = list(map(unquote, parts[: len(own)])) == list(map(unquote, own)) and any(rest)
        if is_inside and all(is_visible(unquote(part)) for part in rest):
            links.append(folder + "/".join(rest))
    return links


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)
