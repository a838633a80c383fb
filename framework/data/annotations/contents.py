"""Hashes of what a table's rows hold: which rows are copies of each other, and which must stay in one split.

They decide which rows a stored run holds out, so how they are computed is part of the run folder's format.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.blanks import blank_file
from framework.data.annotations.prepared import PreparedTable
from framework.data.checks.images import in_threads
from framework.data.checks.repeats import Hashes, distinct, has_few_values, hashed, joined, targets_differ, told_apart

_BLOCK, _BLOCKS = 2**14, 8  # A larger file is known by this many blocks and its size.
_FILE_ROLES = ("video", "image", "image_pair", "audio")  # The first that a table has keeps its rows together.
# Roboflow names its augmented copies ORIGINAL.rf.HASH.jpg, and UCF101 the clips of one video v_CLASS_g01_c01.avi.
_DERIVED = re.compile(r"(?:^|/)(?:([^/]+)\.rf\.\w+|(v_[A-Za-z]+_g\d+)_c\d+)\.\w+$")
_LARGEST_GROUP = 0.1  # This is a share of the rows.
FEWEST_GROUPS = 10  # With fewer speakers, files or articles, one of them would be too large a share to hold out.
_ROUNDED_BITS = np.uint64(12)  # These last bits of a number's 52 differ between 7% and 0.07.


def hash_contents(table: PreparedTable, folders: Mapping[str, Path]) -> dict[str, Any]:
    """`ids` and `repeat_by_nature` are a `Contents`. Rows with one number in `groups` stay together.

    The files of the roles in `folders` count by their content, and other files by their names.
    """
    if "prompt_id" in table.columns.column_names:  # Conversations are hashed while they are read.
        ids = table.columns["prompt_id"].to_numpy().astype(np.uint64)
        return {"ids": ids, "groups": table.image_ids, "repeat_by_nature": has_few_values([ids], ids)}
    files = {role: _files(table, role, folders.get(role)) for role in _FILE_ROLES if table.has_input(role)}
    columns = [*files.values(), *_other_inputs(table)] or [table.image_ids.astype(np.uint64)]
    ids = joined(columns)
    are_few = has_few_values(columns, ids)
    if not table.has("numbers"):
        # Copies go where the first of them, by its hash, would go alone.
        subjects = connected(files["image"], files["image_pair"]) if "image_pair" in files else None
        groups = least_of_equals(table.image_ids, next(iter(files.values()), ids) if subjects is None else subjects)
        if table.has("text_pair") and len(columns) == 2 and not files:
            groups = _with_mirror_images(groups, *columns)
        return {"ids": ids, "groups": groups, "repeat_by_nature": are_few}
    targets = _targets(table) if len(distinct(ids)) < len(ids) else ids
    # Holding out whole values of such inputs would test the model on categories that it has never seen.
    own = told_apart(joined([ids, targets])) if are_few else ids
    for role, hashes in reversed(files.items()):
        own = np.where(hashes == hashed([blank_file(role)])[0], own, hashes)
    is_measured = not files and not table.has("text") and targets_differ(ids, targets)
    return {"ids": ids, "groups": (own >> np.uint64(1)).astype(np.int64), "repeat_by_nature": are_few or is_measured}


def joined_by_original(groups: Any, names: Iterable[str | None]) -> Any:
    """Join the groups of files whose names show that they were made from one original."""
    found = enumerate(_DERIVED.search(name or "") for name in names)
    originals = (f"/{row}" if own is None else own[1] or own[2] for row, own in found)
    return least_of_equals(groups, hashed(own.encode() for own in originals))


def _other_inputs(table: PreparedTable) -> Iterator[Hashes]:
    if table.has("features") and not table.has_input("image"):
        yield _each(table.columns["features"], str.encode)
    if table.has("part"):
        yield hashed(repr(part).encode() for part in table.columns["part"].to_pylist())
    for name in ("text", "text_pair"):
        if table.has(name):
            yield _each(table.columns[name], lambda text: " ".join(text.casefold().split()).encode())
    if table.has("numbers"):
        numbers = pc.list_flatten(table.columns["numbers"]).to_numpy()
        for column in numbers.reshape(len(table), len(numbers) // len(table)).T:
            bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)  # One NaN, and one zero.
            yield (bits + (np.uint64(1) << _ROUNDED_BITS - np.uint64(1))) >> _ROUNDED_BITS
        categories = _each(pc.list_flatten(table.columns["categories"]), str.encode)
        yield from categories.reshape(len(table), len(categories) // len(table)).T


def _targets(table: PreparedTable) -> Hashes:
    return _each(pc.binary_join(table.columns["labels"], "\0"), str.encode)


def _each(column: pa.ChunkedArray, as_bytes: Callable[[Any], bytes]) -> Hashes:
    """Each distinct value of a chunk is hashed once. An empty cell gives 0."""
    parts = [np.zeros(0, np.uint64)]
    for chunk in column.chunks:
        coded = chunk.dictionary_encode()
        hashes = np.append(hashed(map(as_bytes, coded.dictionary.to_pylist())), np.uint64(0))
        parts.append(hashes[coded.indices.fill_null(-1).to_numpy()])
    return np.concatenate(parts)


def _files(table: PreparedTable, role: str, folder: Path | None) -> Hashes:
    """A row has a path, bytes, or a place in a shard."""
    names = table.columns[role].unique().drop_null().to_pylist()
    found = in_threads(len(names), lambda number: _file_hash(folder, names[number]))
    hashes = np.array([*found, 0], np.uint64)
    places = pc.index_in(table.columns[role], pa.array(names, pa.string())).fill_null(-1).to_numpy()
    own: Hashes = hashes[places] + _each(table.columns[f"{role}_bytes"], bytes)
    if (stored := f"{role}_stored") in table.columns.column_names and table.has(stored):
        size, checksum = (pc.list_element(table.columns[stored], n).fill_null(0).to_numpy() for n in (2, 3))
        own += np.where(size | checksum, joined([checksum.astype(np.uint64), size.astype(np.uint64)]), np.uint64(0))
    return own


def _file_hash(folder: Path | None, name: str) -> np.uint64:
    content = name.encode() if folder is None else _content(folder / name)
    number: np.uint64 = hashed([content])[0]
    return number


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= _BLOCK * _BLOCKS:
            return file.read()
        starts = (number * (size - _BLOCK) // (_BLOCKS - 1) for number in range(_BLOCKS))
        return b"%d " % size + b"".join(os.pread(file.fileno(), _BLOCK, start) for start in starts)


def connected(first: Any, second: Any) -> Any:
    """Return, for each pair, the least of the values that a chain of pairs leads to, on either side."""
    values, places = np.unique(np.concatenate([first, second]), return_inverse=True)
    roots, ends = np.arange(len(values)), places.reshape(2, len(first))
    while not np.array_equal(*(pairs := roots[ends])):
        np.minimum.at(roots, pairs.max(0), pairs.min(0))
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]
    return values[pairs[0]]


def least_of_equals(groups: Any, hashes: Hashes) -> Any:
    """Groups that share a hash become one."""
    values, by_group = np.unique(groups, return_inverse=True)
    return values[connected(by_group, len(values) + np.unique(hashes, return_inverse=True)[1])]


def is_in_long_chain(groups: Any) -> Any:
    """Say for each row whether its group is too large to be held out whole."""
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return sizes[places] > max(10, _LARGEST_GROUP * len(groups))


def _with_mirror_images(groups: Any, first: Hashes, second: Hashes) -> Any:
    """A pair of texts and its mirror image often have one label, so they stay together.

    Where every pair is there in both orders, that chains most rows. Such rows then stay with their mirror image alone.
    """
    linked = least_of_equals(groups, unordered := joined([first + second]))
    is_mirrored = np.isin(joined([second, first]), joined([first, second])) & (first != second)
    alone = np.where(is_mirrored, (unordered >> np.uint64(1)).astype(np.int64), groups)
    return np.where(is_in_long_chain(linked), alone, linked)
