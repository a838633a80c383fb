"""Asking a server, again if it fails, and naming it if it goes on failing."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from framework.data.remote.urls import is_web, shown
from framework.errors import ConfigError, DataError, full_disk
from framework.utils.imports import optional, require
from framework.utils.secrets import redact

S = TypeVar("S")
T = TypeVar("T")

PAUSES = (0.5, 2.0, 6.0)  # Seconds before each further try.
TIMEOUT = 30  # Seconds without a byte.
_REQUESTS_AT_ONCE = 16
_LIBRARIES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs"}
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "Content-MD5", "Digest", "blob_id"),
    *("Last-Modified", "LastModified", "mtime", "created"),
)


class Remote(NamedTuple):
    url: str
    size: int | None
    version: str  # It changes with the content. It is empty where the server gives none.

    @classmethod
    def of(cls, url: str, about: dict[str, Any]) -> "Remote":
        """Read what fsspec tells of a file. A link such as `latest` may move to another of the same size and date."""
        version = str(next((about[key] for key in _VERSION_KEYS if about.get(key)), ""))
        asked, given = (unquote(urlsplit(own).path) for own in (url, about.get("url", url)))
        if version and given != asked:
            version += f" {hashlib.sha256(given.encode()).hexdigest()[:16]}"
        return cls(url, about.get("size"), version)


class NotFound(DataError):
    pass


def asking(url: str, ask: Callable[[Any, str], T]) -> T:
    """`ask` gets the file system, and the path in it."""
    system, path = system_of(url)
    for pause in (*PAUSES, None):
        try:
            return ask(system, path)
        except Exception as error:  # Each file system has errors of its own.
            if full_disk(error):
                raise
            cause = error.__cause__ or error
            if _is_missing(url, error):
                raise NotFound(f"{shown(url)} does not exist. Check the URL.") from None
            if pause is None:
                reason = f"HTTP {cause.status}" if hasattr(cause, "status") else f"{type(cause).__name__}: {cause}"
                reason = redact(reason.replace(url, shown(url)))
                raise DataError(
                    f"{shown(url)} cannot be read, after {len(PAUSES) + 1} tries ({reason:.200}).\n"
                    "Check the server and your credentials. The same command goes on from the last checkpoint."
                ) from None
            time.sleep(pause)
    raise AssertionError


def at_once(request: Callable[[S], T], items: Iterable[S]) -> list[T]:
    """Several requests wait for the server together. After a failure, no further one starts."""
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


def download(remote: Remote, file: IO[bytes]) -> None:
    def copy(system: Any, path: str) -> None:
        file.seek(0)
        file.truncate()
        file.writelines(_blocks(remote, system, path))
        file.flush()

    asking(remote.url, copy)


def with_version(remote: Remote) -> Remote:
    """Give the file a version. If the server has none, the file is read, and its hash serves."""

    def hashed(system: Any, path: str) -> str:
        digest = hashlib.sha256()
        for block in _blocks(remote, system, path):
            digest.update(block)
        return digest.hexdigest()

    return remote if remote.version else remote._replace(version=asking(remote.url, hashed))


def system_of(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    if library := _LIBRARIES.get(url.partition("://")[0]):
        require(library)
    options: dict[str, Any] = {}
    if is_web(url):
        timeout = optional("aiohttp").ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=TIMEOUT)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        system, path = optional("fsspec").core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{shown(url)} cannot be opened: {redact(str(error))}.") from None
    return system, path


def _blocks(remote: Remote, system: Any, path: str) -> Iterator[bytes]:
    size = 0
    with system.open(path, "rb", **({"block_size": 0} if is_web(remote.url) else {})) as source:
        while block := source.read(2**22):
            size += len(block)
            yield block
    if remote.size not in (None, size):
        raise OSError(f"it gave {size:,} of {remote.size:,} bytes")


def _is_missing(url: str, error: Exception) -> bool:
    """On the web, fsspec raises FileNotFoundError for any failure, with the real one as its cause."""
    if not isinstance(error, FileNotFoundError):
        return False
    return not is_web(url) or error.__cause__ is None or getattr(error.__cause__, "status", None) == 404
