"""Local copies of a dataset's remote files. Its reader then knows nothing of URLs."""

import json
import posixpath
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, unquote

from framework.config.run_hash import full_digest
from framework.data.remote.servers import NotFound, Remote, download, is_web, list_files, shown
from framework.utils.console import log
from framework.utils.files import is_url, replacing, write_text

_FOLDER = "copies-of-urls"
_THREADS = 8


def joined(root: str, name: str = "") -> str:
    """A URL, or a path."""
    root, name = (str(text).removeprefix("file://") for text in (root, name))
    if is_url(name):
        return name
    if is_url(root) and not name.startswith(("/", "~")):
        return f"{root.rstrip('/')}/{name.removeprefix('./')}" if name not in ("", ".") else root
    return str(Path(root).expanduser() / Path(name).expanduser())


def local_path(data_dir: str | None, root: str, name: str = "") -> Path:
    if not is_url(place := joined(root, name)):
        return Path(place)
    if data_dir is None:
        raise ValueError(f"{shown(place)} needs a data_dir for its copy.")
    protocol, _, rest = shown(place).partition("://")
    rest = unquote(rest) if is_web(place) else rest
    return Path(data_dir, _FOLDER, protocol, posixpath.normpath(f"/{rest}").lstrip("/"))


def fetch(data_dir: str | None, root: str, name: str = "") -> None:
    """Bring the copy of a file, a folder or a pattern up to date. A path needs none."""
    if not is_url(url := joined(root, name)) or data_dir is None:
        return
    record = Path(data_dir, _FOLDER, f".{full_digest(shown(url))[:24]}.json")
    before = json.loads(record.read_bytes()) if record.exists() else {}
    remotes = {shown(remote.url): remote for remote in list_files(url)}
    now = {name: [remote.size, remote.version] for name, remote in remotes.items()}
    stale = [name for name in now if before.get(name) != now[name] or not local_path(data_dir, name).exists()]
    if stale:
        log.info(f"Copying {len(stale):,} file{'s' * (len(stale) > 1)} of {shown(url)} to {record.parent}")
    pool = ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(lambda name: _copy(remotes[name], local_path(data_dir, name)), stale))
    finally:
        pool.shutdown(cancel_futures=True)
    for name in before.keys() - now.keys():
        local_path(data_dir, name).unlink(missing_ok=True)
    write_text(record, json.dumps(now))


def fetch_named(folder: Path, name: str) -> bool:
    """A file that a table names, if `folder` is a copy. Return whether it is here now."""
    if _FOLDER not in folder.parts or name.startswith("/"):
        return False
    protocol, host, *parts = folder.parts[folder.parts.index(_FOLDER) + 1 :]
    below = posixpath.normpath("/".join(["", *parts, name]))[1:]  # No name can lead to another host.
    start = f"{protocol}://{host}/"
    try:
        _copy(
            Remote(start + (quote(below) if is_web(start) else below), None, ""),
            Path(*folder.parts[: len(folder.parts) - len(parts)], below),
        )
    except NotFound:
        return False
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / name).exists()


def _copy(remote: Remote, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        download(remote, file)
