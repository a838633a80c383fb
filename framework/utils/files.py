"""Atomic writes, and the paths of a run folder."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from framework.errors import DataError, NewerFormat, WriteError, full_disk
from framework.utils.partials import clear_remains, partial_beside, remove

FORMAT_VERSION = 2  # It covers a run folder's JSON files, saved config, checkpoints and model.

MODEL_FILE, SWEEP_FILE = "model.json", "sweep.json"
_CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "__pycache__"),
}


class RunFolder:
    """The path of each part of a run."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.record = self.root / "run.json"
        self.fingerprint = self.root / "fingerprint.json"
        self.status = self.root / "status.json"
        self.metrics = self.root / "metrics.jsonl"
        self.speed = self.root / "speed.jsonl"
        self.pictures = self.root / "pictures"
        self.result = self.root / "result.json"
        self.checkpoints = self.root / "checkpoints"
        self.model = self.root / "model"
        self.weights = self.model / "model.safetensors"
        self.predictions = self.root / "predictions"
        self.logs = self.root / "logs"
        self.tensorboard = self.root / "tensorboard"
        self.trackers = self.root / "trackers"
        self.evaluations = self.root / "eval"
        self.baselines = self.root / "baseline"  # They belong to no run, so none of them is in its way.
        self.live = self.root / ".live"  # Locks and addresses of the job that is running; no results.

    def contents(self) -> list[Path]:
        """The entries that a run owns and that exist. The record, which marks a folder as a run's, comes last."""
        owned = (
            *(self.status, self.checkpoints, self.model, self.result, self.metrics, self.predictions),
            *(self.evaluations, self.tensorboard, self.trackers, self.logs, self.fingerprint),
            *(self.speed, self.pictures, self.config, self.record),
        )
        return [path for path in owned if path.exists()]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside `path` to write to; it takes the place of `path` only once it is whole."""
    with _partial(path) as partial:
        yield partial
        with _as_write_error(path):
            flush_to_disk(partial)
            partial.replace(path)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder; once it is whole, it becomes `folder`, which must be missing or empty."""
    with scratch_beside(folder) as partial:
        yield partial
        with _as_write_error(folder):
            partial.replace(folder)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield an empty folder on the disk of `path`, and remove it afterwards."""
    with _partial(path) as partial:
        with _as_write_error(path):
            partial.mkdir()
        yield partial


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Raise a `WriteError` for `path`, whatever error a library makes of a full disk."""
    try:
        yield
    except Exception as error:
        if cause := full_disk(error):
            raise WriteError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    with _as_write_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    clear_remains(path.parent)
    partial = partial_beside(path)
    try:
        with naming_full_disk(path):
            yield partial
    except OSError as error:
        if not str(error.filename).startswith(str(partial)):  # The block may read, too.
            raise
        raise WriteError(error.errno, error.strerror, str(path)) from error
    finally:
        remove(partial)


@contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from error


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def append(path: Path, content: bytes) -> None:
    """Append all of `content` or none of it, to a file that has one writer."""
    with _as_write_error(path), path.open("ab", buffering=0) as file:
        end = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(end)
            raise


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which every reader accepts: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False)


def plain(value: Any) -> Any:
    """Numbers and lists, for JSON."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A negative number is none."""
    looks_like_formula = text.lstrip(" ").startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"-[0-9.]+", text)
    return f"'{text}" if looks_like_formula else text


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    """Read one of our own JSON files, or return an empty dict if it does not exist."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it from a copy, or remove it.") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} is not one of Lockstep's files. Restore it from a copy, or remove it.")
    check_format(path, content.get("format_version", FORMAT_VERSION))
    return content


def check_format(path: Path, version: object) -> None:
    if type(version) is not int or version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade Lockstep."
        )


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files, less what systems and file servers keep there for themselves."""

    def fail(error: OSError) -> None:
        raise error

    for name, subfolders, files in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(name)
        subfolders[:] = sorted(name for name in subfolders if is_visible(name) and not _leads_back(folder, name))
        yield folder, sorted(filter(is_visible, files))


def visible_files(root: Path) -> list[Path]:
    return [folder / name for folder, names in (walk(root) if root.is_dir() else ()) for name in names]


def data_files_in(root: Path, suffixes: Collection[str]) -> list[str]:
    """Return the paths from `root` of the files with these endings. The pictures in a run's folder are no data."""
    found, runs = [], [root / "runs"]
    for folder, names in walk(root) if root.is_dir() else ():
        runs += [folder] if RunFolder(folder).record.name in names and folder != root else []
        if not any(map(folder.is_relative_to, runs)):
            start = folder.relative_to(root)
            found += [(start / name).as_posix() for name in names if Path(name).suffix.lower() in suffixes]
    return found


def is_visible(name: str) -> bool:
    """iCloud leaves a hidden stand-in for a file that it has taken off the disk."""
    return (not name.startswith(".") or name.endswith(".icloud")) and name.lower() not in _CLUTTER


def _leads_back(folder: Path, name: str) -> bool:
    return (folder / name).is_symlink() and folder.resolve().is_relative_to((folder / name).resolve())


def remember(marker: Path) -> None:
    """Leave an empty file, if the disk allows. It only saves work."""
    with suppress(OSError):
        write_text(marker, "")


def refresh(folder: Path) -> None:
    """Make a network file system forget what it has cached about which files are in `folder`."""
    with suppress(OSError):
        os.listdir(folder)
