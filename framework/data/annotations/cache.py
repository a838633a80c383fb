"""Where prepared tables are kept, and when one is stale."""

import json
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from framework.config.run_hash import full_digest
from framework.data.annotations.checks import check_table
from framework.data.annotations.contents import hash_contents
from framework.data.annotations.prepared import VERSION, PreparedTable, write_batches, write_table, write_with_files
from framework.data.annotations.rows import Source
from framework.data.builder import ANYTHING
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.layout import Layout
from framework.data.formats.parquet import parts_of
from framework.data.remote.copies import refresh_named
from framework.errors import DataError
from framework.utils.console import log
from framework.utils.files import replacing, write_text

EMPTY = Kind("Files without rows", "Name another file, or none.")


class _Faulty(Exception):
    pass


class Cache:
    """A table is kept only if it passed its checks, so one that is here needs none."""

    def __init__(self, data_dir: str, inputs: Collection[str], max_value: float | None) -> None:
        self.folder, self._inputs, self._max_value = Path(data_dir) / "annotations", sorted(inputs), max_value

    def prepare(self, source: Source, problems: Problems) -> PreparedTable:
        path, before = self._path_of(source), len(problems)
        if path.exists():
            has_changed = self._refresh_files(table := PreparedTable(path), source)
            if not has_changed and (not source.depends_on_images or _mark_of_images(path, table, source).exists()):
                return table
            for stale in self.folder.glob(f"{path.stem}.*"):
                stale.unlink(missing_ok=True)
        log.info(f"Checking {source.name}")
        layout = Layout(Origin(source.name))
        try:
            with replacing(path) as partial:
                table = self._fill(partial, source, layout, problems)
                if not len(table) and len(problems) == before:
                    problems.add(EMPTY, source.name, "it has none below its header")
                if len(problems) > before:
                    raise _Faulty
                if source.depends_on_images:
                    _mark_of_images(path, PreparedTable(partial), source).touch()
        except _Faulty:
            return table  # Still mapped, for the checks that compare splits.
        except OSError as error:
            raise DataError(f"{self.folder} cannot be written: {error}. Set env.data_dir to another folder.") from None
        return PreparedTable(path)

    def open(self, source: Source) -> PreparedTable:
        if not (path := self._path_of(source)).exists():
            raise DataError(
                f"{source.name} was not prepared in {self.folder}, or has changed since. Start again. If nodes do not "
                "share env.data_dir, set distributed.prepare_on=node."
            )
        return PreparedTable(path)

    def trained_rows_file(self, source: Source, division: Any) -> Path:
        """Name the file of the training rows' hashes, leaving out what a trained run passes on to its evaluation."""
        options = {name: value for name, value in source.options.items() if name not in ("classes", "one_text")}
        return self._path_of(replace(source, options=options | {"division": division})).with_suffix(".trained.npz")

    def contents(self, table: PreparedTable, source: Source) -> dict[str, Any]:
        """See `hash_contents`. The preparing rank computes them, and the others find them."""
        if not table.path.exists():  # It failed its checks, so its files may be missing.
            return hash_contents(table, {})
        if not (path := table.path.with_suffix(".contents.npz")).exists():
            is_read = {role: bool({role, ANYTHING} & {*self._inputs}) for role in ("audio", "video")}
            is_read |= {role: role in self._inputs for role in ("image", "image_pair")}
            found = hash_contents(table, {role: source.folders[role] for role in is_read if is_read[role]})
            with replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, **found)
        with np.load(path) as saved:
            return dict(saved)

    def remembered(self, table: PreparedTable, about: Any, compute: Callable[[], Any]) -> Any:
        """A value that takes a pass over the table. The preparing rank computes it, and the others find it."""
        path = table.path.with_suffix(f".{full_digest(about)[:12]}.json")
        if not path.exists():
            write_text(path, json.dumps(compute()))
        return json.loads(path.read_bytes())

    def _fill(self, path: Path, source: Source, layout: Layout, problems: Problems) -> PreparedTable:
        before = len(problems)
        (write_batches if source.in_batches else write_table)(path, source.read(layout, problems), layout)
        self._refresh_files(table := PreparedTable(path), source)
        if (files := check_table(table, source, self._inputs, self._max_value, problems)) and len(problems) == before:
            with replacing(path) as renamed:
                write_with_files(renamed, table, files)
        return table

    def _refresh_files(self, table: PreparedTable, source: Source) -> bool:
        """Update the copies of the files that a remote table names. Return whether any has changed."""
        roles = [role for role in source.folders if {role, ANYTHING} & {*self._inputs}]
        changes = [refresh_named(source.folders[role], _names_in(table, role)) for role in roles]
        return any(changes)

    def _path_of(self, source: Source) -> Path:
        folders = [os.path.abspath(folder) for folder in source.folders.values()]
        about = [VERSION, source.name, source.options, folders, self._inputs, list(map(stamp, source.files))]
        return self.folder / f"{full_digest([*about, self._max_value])[:24]}.arrow"


def _names_in(table: PreparedTable, role: str) -> Iterator[str]:
    yield from table.columns[role].unique().drop_null().to_pylist()


def _mark_of_images(path: Path, table: PreparedTable, source: Source) -> Path:
    """Name the file that lies beside a table if it was made from the images as they are now."""
    return path.with_suffix(f".{stamp_of_many(source.images, _names_in(table, 'image'))}.images")


def stamp_of_many(folder: Path, names: Iterable[str]) -> int:
    """Return a number that changes when one of many small files does."""
    checksum = 0
    for name in names:
        with suppress(OSError, ValueError):  # The reader reports it.
            status = os.stat(folder / name)
            checksum = zlib.crc32(repr((name, status.st_size, status.st_mtime_ns)).encode(), checksum)
    return checksum


def stamp(path: Path) -> list[Any]:
    if os.path.isdir(path):
        return list(map(stamp, parts_of(path)))
    try:
        with path.open("rb") as file:  # Opening makes a network file system look again.
            status = os.fstat(file.fileno())
    except OSError:
        return []
    return [os.path.abspath(path), status.st_size, status.st_mtime_ns]
