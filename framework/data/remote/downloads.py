"""Downloads that are checked, retried and unpacked safely. There is no barrier here: one rank calls this alone."""

import logging
import os
import shutil
import tarfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

import pooch
import requests
from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from framework.data.remote.urls import identity, shown
from framework.errors import DataError
from framework.utils.console import EVERY_RANK, log
from framework.utils.files import scratch_beside, write_text

RETRIES = 2
TIMEOUT = 30  # Seconds without a byte.

_given: dict[Path, tuple[list[str], str]] = {}  # The files that this process has been given, with source and checksum.
_SECONDS_BETWEEN_LINES = 30


def download(url: str, folder: str | os.PathLike[str], checksum: str, *, extract: bool = False) -> Path:
    """Fetch a file, unless a whole copy is there, and return its path. A file that the user has put in place is checked
    and used.

    Args:
        url: Where the file is.
        folder: Where it is kept.
        checksum: Its checksum, as `sha256:...` or `md5:...`.
        extract: Whether to unpack the file, and return the unpacked folder.
    """
    file = Path(folder) / Path(unquote(urlsplit(url).path)).name
    _refuse_taken(file, url, checksum)
    unpacked = file.with_name(file.name.removesuffix(file.suffix).removesuffix(".tar"))
    result = unpacked if extract else file
    # Written last: whatever lies there without it may be half of a download or of an archive.
    marker = file.with_name(f".{file.name}.{'unpacked' if extract else 'checked'}")

    def stamp() -> str:
        return checksum if extract else f"{checksum} {file.stat().st_size}"

    def is_done() -> bool:
        return result.exists() and marker.exists() and marker.read_text() == stamp()

    if not is_done():  # First without the lock, which a read-only data folder would not allow.
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not is_done():
                _fetch(url, file, checksum)
                if extract:
                    _unpack(file, unpacked, marker)
                write_text(marker, stamp())
    _given[file.absolute()] = identity(url), checksum
    return result


def _refuse_taken(file: Path, url: str, checksum: str) -> None:
    """A second source of the same name would replace a file that the program still means to read."""
    source, known = _given.get(file.absolute(), (None, checksum))
    if known != checksum and source != identity(url) and file.exists():
        raise DataError(f"{shown(url)} would replace {file}, which came from another URL. Give it a folder of its own.")


def _fetch(url: str, file: Path, checksum: str) -> None:
    if file.exists() and _matches(file, checksum):
        return
    with scratch_beside(file) as scratch, _quiet_pooch(), DownloadProgress(file.name) as progress:
        fetcher = pooch.create(
            scratch, "", registry={file.name: checksum}, urls={file.name: url}, retry_if_failed=RETRIES
        )
        try:
            fetcher.fetch(file.name, downloader=pooch.HTTPDownloader(progressbar=progress, timeout=TIMEOUT))
        except requests.RequestException as error:
            reason = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            raise DataError(
                f"could not download {shown(url)} ({reason}, {RETRIES + 1} tries).\n"
                f"Fetch it on another machine, and put it at {file.resolve()}"
            ) from None
        except ValueError:
            raise DataError(
                f"{shown(url)} does not match its checksum {checksum} ({RETRIES + 1} tries).\n"
                f"The source has changed, or a proxy altered it. Put a good copy at {file.resolve()}"
            ) from None
        (scratch / file.name).replace(file)


def _matches(file: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.lower().rpartition(":")
    return bool(pooch.file_hash(str(file), algorithm or "sha256") == expected)


def _unpack(archive: Path, destination: Path, marker: Path) -> None:
    if destination.exists() and not marker.exists():
        raise DataError(f"{destination} is in the way of unpacking {archive.name}. Move it, or remove it.")
    with scratch_beside(archive) as scratch:
        try:
            _extract(archive, scratch)
        except (tarfile.TarError, zipfile.BadZipFile) as error:
            raise DataError(f"{archive} cannot be unpacked safely: {error}") from None
        write_text(marker, "unpacking")  # The destination is ours to replace, if this is cut short.
        shutil.rmtree(destination, ignore_errors=True)
        scratch.rename(destination)


def _extract(archive: Path, folder: Path) -> None:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(folder)  # It keeps every member inside the folder, and makes no links.
    else:
        with tarfile.open(archive) as tarred:
            tarred.extractall(folder, filter="data")


@contextmanager
def _quiet_pooch() -> Iterator[None]:
    logger = pooch.get_logger()
    level, logger.level = logger.level, logging.WARNING
    try:
        yield
    finally:
        logger.level = level


class DownloadProgress:
    """A progress bar for pooch. pooch's own would fill a log file with redraws, where this writes a few lines."""

    def __init__(self, name: str) -> None:
        self.total = 0  # Set by pooch.
        self._name, self._done, self._last_line = name, 0, time.monotonic()
        console = Console()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
        self._bar = Progress(
            *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task(name, total=None)

    def __enter__(self) -> Self:
        log.info(f"Downloading {self._name}", extra=EVERY_RANK)
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, size: int) -> None:
        self._done += size
        self._bar.update(self._task, completed=self._done, total=self.total or None)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info(f"Downloading {self._name}: {self._done / 1e6:.0f} of {self.total / 1e6:.0f} MB", extra=EVERY_RANK)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        self.reset()
