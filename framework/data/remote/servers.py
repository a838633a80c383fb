"""Asking a server, again if it fails, and naming it if it goes on failing."""

import shutil
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeVar

from framework.errors import ConfigError, DataError
from framework.utils.imports import optional, require

T = TypeVar("T")

PAUSES = (0.5, 2.0, 6.0)  # Seconds before each further try.
TIMEOUT = 30  # Seconds without a byte.
_LIBRARIES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "Last-Modified", "LastModified", "mtime", "created")


class Remote(NamedTuple):
    url: str
    size: int | None
    version: str  # It changes with the content, where the server says so.


class NotFound(DataError):
    pass


def shown(url: str) -> str:
    """Without a password or a signature."""
    protocol, _, rest = url.partition("://")
    host, slash, path = (rest.partition("?")[0] if is_web(url) else rest).partition("/")
    return f"{protocol}://{host.rpartition('@')[2]}{slash}{path}" if rest else url


def asking(url: str, ask: Callable[[Any, str], T]) -> T:
    """`ask` gets the file system, and the path in it."""
    system, path = _system_of(url)
    for pause in (*PAUSES, None):
        try:
            return ask(system, path)
        except Exception as error:  # Each file system has errors of its own.
            cause = error.__cause__ or error
            if isinstance(error, FileNotFoundError) and (
                not is_web(url) or getattr(cause, "status", 404 * (cause is error)) == 404
            ):
                raise NotFound(f"{shown(url)} does not exist. Check the URL.") from None
            if pause is None:
                reason = f"HTTP {cause.status}" if hasattr(cause, "status") else f"{type(cause).__name__}: {cause}"
                reason = reason.replace(url, shown(url))
                raise DataError(
                    f"{shown(url)} cannot be read, after {len(PAUSES) + 1} tries ({reason:.200}).\n"
                    "Check the server and your credentials. The same command goes on from the last checkpoint."
                ) from None
            time.sleep(pause)
    raise AssertionError


def list_files(url: str) -> list[Remote]:
    """The file itself, all files below a folder, or those that match a pattern."""

    def find(system: Any, path: str) -> dict[str, Any]:
        system.invalidate_cache()
        if any(mark in (path.partition("?")[0] if is_web(url) else path) for mark in "*?["):
            return dict(system.glob(path, detail=True))
        about = system.info(path)
        is_page = is_web(url) and about.get("mimetype") == "text/html"
        return dict(system.find(path, detail=True)) if about["type"] == "directory" or is_page else {"": about}

    system, _ = _system_of(url)
    found = sorted(item for item in asking(url, find).items() if item[1]["type"] != "directory")
    if not found:
        raise NotFound(f"There is no file at {shown(url)}. Check the URL.")
    return [Remote(_url_beside(url, name, system), about.get("size"), _version(about)) for name, about in found]


def download(remote: Remote, file: IO[bytes]) -> None:
    def copy(system: Any, path: str) -> None:
        file.seek(0)
        file.truncate()
        with system.open(path, "rb", **({"block_size": 0} if is_web(remote.url) else {})) as source:
            shutil.copyfileobj(source, file, 2**22)
        if remote.size is not None and file.tell() != remote.size:
            raise OSError(f"it gave {file.tell():,} of {remote.size:,} bytes")
        file.flush()

    asking(remote.url, copy)


def _url_beside(url: str, name: str, system: Any) -> str:
    """The path of some file systems has no host."""
    if not name or "://" in name:
        return name or url
    path = system._strip_protocol(url).rstrip("/")
    start = url.rstrip("/").removesuffix(path)
    return str(start + name if start != url.rstrip("/") else system.unstrip_protocol(name))


def _version(about: dict[str, Any]) -> str:
    return str(next((about[key] for key in _VERSION_KEYS if about.get(key)), ""))


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _system_of(url: str) -> tuple[Any, str]:
    if library := _LIBRARIES.get(url.partition("://")[0]):
        require(library)
    options: dict[str, Any] = {}
    if is_web(url):
        timeout = optional("aiohttp").ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=TIMEOUT)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        system, path = optional("fsspec").core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{shown(url)} cannot be opened: {error}.") from None
    return system, path
