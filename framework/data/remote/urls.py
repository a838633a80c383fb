"""The parts of a URL: those that say which file it is, and those that only give access to it."""

import re
from collections.abc import Iterable
from pathlib import Path

from framework.errors import DataError
from framework.utils.files import is_url
from framework.utils.secrets import signing

_LOGIN = re.compile(r"(?<=://)([^/?]*)@")


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """The query keeps its question mark. Outside the web, a question mark is part of a pattern."""
    start, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    return start, mark + query


def shown(url: str) -> str:
    """Return the URL for messages, without its login or query."""
    return _LOGIN.sub("", split_query(url)[0])


def identity(url: str) -> list[str]:
    """Return what can change the content: the place, the user and the query, without any signature."""
    login = found[1] if (found := _LOGIN.search(url)) else ""
    is_token = is_web(url) and ":" not in login
    pairs = [pair for pair in split_query(url)[1][1:].split("&") if pair]
    query = "&".join(pair for pair, signs in zip(pairs, signing(pairs), strict=True) if not signs)
    return [shown(url), "" if is_token else login.partition(":")[0], query]


def with_access_of(model: str, bare: str) -> str:
    """Undo `shown`: give `bare` the login and the query of `model`, a URL on the same server."""
    if found := _LOGIN.search(model):
        start = model[: found.start()]
        bare = start + found[0] + bare.removeprefix(start)
    return bare + split_query(model)[1]


def joined(root: str, name: str = "") -> str:
    """A URL, or a path. The query of `root` goes along, unless `name` has its own."""
    root, name = (str(text).removeprefix("file://") for text in (root, name))
    if is_url(name):
        return name
    if not is_url(root) or name.startswith(("/", "~")):
        return str(Path(name).expanduser() if is_url(root) else Path(root).expanduser() / Path(name).expanduser())
    if name in ("", "."):
        return root
    start, query = split_query(root)
    return f"{start.rstrip('/')}/{name.removeprefix('./')}{'' if '?' in name else query}"


def refuse_lookalikes(places: Iterable[str]) -> None:
    """A token may also choose the file, and then two splits would share one copy."""
    seen: dict[tuple[str, ...], str] = {}
    for url in filter(is_url, places):
        if seen.setdefault(tuple(identity(url)), url) != url:
            raise DataError(
                f"Two of the dataset's URLs of {shown(url)} differ only in a password, token or signature, so they may "
                "be one file or two.\nFor one file, give the same URL twice. For two, download them and name the paths."
            )
