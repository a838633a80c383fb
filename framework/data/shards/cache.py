"""What has been fetched of remote shards, on a disk that ranks and jobs share. The least recently used goes first."""

import gzip
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from framework.config.run_hash import full_digest
from framework.data.remote.servers import Remote, download
from framework.data.shards.listing import identity_of, is_compressed
from framework.utils.files import is_url, naming_full_disk, replacing

_ABANDONED_AFTER = 600  # Seconds.
_CHECKS = 64  # Times that a process looks at the folder's size while it writes as much as the limit.


class ShardCache:
    """A shard's file is sparse, and holds each fetched part at its own offset. A checksum tells whether it is there."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit, self._unchecked = folder, limit, 0

    def whole(self, shard: Remote) -> IO[bytes]:
        """Open, and unpacked. It stays readable if it is evicted."""
        if not is_url(shard.url) and not is_compressed(shard.url):
            return open(shard.url, "rb")
        path = self._path(shard, "whole")
        with suppress(FileNotFoundError):
            return _used(path)
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / f".{path.name[:2]}.lock"):
            if path.exists():
                return _used(path)
            self._evict(shard.size or 0)
            with replacing(path) as partial:
                with partial.open("wb") as target:
                    self._fill(shard, target)
                file = partial.open("rb")  # Before it has its name, under which another rank may evict it.
        self._evict()
        return file

    def part(self, shard: Remote, offset: int, size: int, is_right: Callable[[bytes], bool]) -> bytes | None:
        for kind in ("parts", "whole"):
            with suppress(FileNotFoundError), _used(self._path(shard, kind)) as file:
                if is_right(content := os.pread(file.fileno(), size, offset)):
                    return content
        return None

    def keep(self, shard: Remote, offset: int, content: bytes) -> None:
        with naming_full_disk(path := self._path(shard, "parts")):
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(content)
        self._unchecked += len(content)
        if self._unchecked > self._limit / _CHECKS:
            self._evict()

    def _fill(self, shard: Remote, file: IO[bytes]) -> None:
        if not is_compressed(shard.url):
            download(shard, file)
            return
        with tempfile.TemporaryFile(dir=self._folder) if is_url(shard.url) else open(shard.url, "rb") as packed:
            if is_url(shard.url):
                download(shard, packed)
                packed.seek(0)
            shutil.copyfileobj(gzip.GzipFile(fileobj=packed, mode="rb"), file, 2**22)
        file.flush()

    def _path(self, shard: Remote, kind: str) -> Path:
        return self._folder / f"{full_digest([identity_of(shard), *shard[1:]])[:24]}.{kind}"

    def _evict(self, needed: int = 0) -> None:
        self._unchecked, files = 0, []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                files.append(((about := entry.stat()).st_mtime, 512 * about.st_blocks, entry))
        excess = needed + sum(size for _, size, _ in files) - self._limit
        for modified, size, entry in sorted(files, key=lambda file: file[0]):
            is_being_written = ".partial" in entry.name and time.time() - modified < _ABANDONED_AFTER
            if excess > 0 and size and not is_being_written:
                Path(entry.path).unlink(missing_ok=True)
                excess -= size


def _used(path: Path) -> IO[bytes]:
    file = path.open("rb")
    with suppress(OSError):  # It may be another user's.
        os.utime(file.fileno())
    return file
