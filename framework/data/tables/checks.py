"""What can be wrong with a table whose rows could all be read."""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.processors.image_io import header_problem
from framework.data.tables.problems import Kind, Problems
from framework.data.tables.rows import Source
from framework.data.tables.table import Split, Table
from framework.errors import suggest

DUPLICATE_ID = Kind("Duplicate ids", "Give each row its own, or number the rows with dataset.columns.id=null.")
BAD_IMAGE = Kind("Missing or unreadable images", "Check dataset.images, the folder that their paths start from.")
BAD_FEATURES = Kind("Missing region features", "Check dataset.features, the folder that holds them.")
NO_LABEL = Kind("Rows without a label", "Label all rows of a split or, in val and test, none.")
OTHER_LABELS = Kind("Labels of another kind", "Use the same column in every file.")
UNSEEN_LABEL = Kind("Labels unseen in training", "Correct them, or list every class in dataset.classes.")
LABEL_SPELLING = Kind("One label in several spellings", "Spell them alike, or list every class in dataset.classes.")

_THREADS, _FILES_A_TASK = 8, 256  # On a network file system, the time goes into waiting for each file.


def find_file(folder: Path, name: str) -> Path:
    """Windows writes paths with backslashes, and macOS spells accents with other code points than Linux does."""
    if (path := folder / name).exists():
        return path
    others = (folder / unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    return next((other for other in others if other.exists()), path)


def find_features(folder: Path, name: str) -> Path:
    """`name` is the file, or the image that it is named after."""
    names = [name] if name.lower().endswith((".npy", ".npz")) else []
    stem = Path(name.replace("\\", "/"))
    names = names or [str(part.with_suffix(kind)) for part in (stem, Path(stem.name)) for kind in (".npy", ".npz")]
    return next((path for path in (find_file(folder, option) for option in names) if path.exists()), folder / names[0])


def features_column(table: Table) -> str:
    return "features" if table.has("features") else "image"


def check_table(table: Table, source: Source, inputs: Collection[str], problems: Problems) -> None:
    _check_ids(table, problems)
    if "image" in inputs:

        def image_problem(name: str) -> str | None:
            reason = header_problem(source.images / name) and header_problem(find_file(source.images, name))
            return reason and f"{source.images / name}: {reason}"

        _check_files(table, "image", image_problem, BAD_IMAGE, problems)
        for row in np.flatnonzero(table.columns["image_bytes"].is_valid()).tolist():
            if reason := header_problem(table.cell("image_bytes", row)):
                problems.add(BAD_IMAGE, table.place_of(row), reason)
    if "features" in inputs:

        def features_problem(name: str) -> str | None:
            path = find_features(source.features, name)
            return None if path.is_file() else f"there is no {path}"

        _check_files(table, features_column(table), features_problem, BAD_FEATURES, problems)


def _check_ids(table: Table, problems: Problems) -> None:
    codes = table.columns["id"].combine_chunks().dictionary_encode().indices.to_numpy()
    _, first = np.unique(codes, return_index=True)
    for row in np.flatnonzero(first[codes] != np.arange(len(codes))).tolist():
        earlier = f"{table.layout.origin.unit} {table.cell('place', first[codes[row]])}"
        problems.add(DUPLICATE_ID, table.place_of(row), f"'{table.cell('id', row)}' is also the id of {earlier}")


def _check_files(table: Table, column: str, check: Callable[[str], str | None], kind: Kind, problems: Problems) -> None:
    """Each file once, however many rows name it."""
    names = pc.unique(table.columns[column]).drop_null()

    def check_some(start: int) -> dict[str, str]:
        some = names[start : start + _FILES_A_TASK].to_pylist()
        return {name: reason for name in some if (reason := _safely(check, name))}

    pool = ThreadPoolExecutor(_THREADS)
    try:
        parts = pool.map(check_some, range(0, len(names), _FILES_A_TASK))
        reasons = {name: reason for part in parts for name, reason in part.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    for row in _rows_with(table.columns[column], list(reasons)):
        problems.add(kind, table.place_of(row), reasons[table.cell(column, row)])


def _safely(check: Callable[[str], str | None], name: str) -> str | None:
    try:
        return check(name)
    except (OSError, ValueError):  # Such as a text in the column for images.
        return f"'{name:.60}' cannot be a file's name"


def _rows_with(values: Any, wanted: Sequence[str]) -> Iterator[int]:
    return iter(np.flatnonzero(pc.is_in(values, pa.array(wanted, pa.string()))).tolist() if wanted else ())


def label_counts(split: Split) -> dict[str, int]:
    counts = pc.value_counts(pc.list_flatten(split.column("labels")))
    return dict(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True))


def check_labelling(split: Split, role: str, problems: Problems) -> None:
    layout = split.table.layout
    if layout.label_role != role:
        problems.add(OTHER_LABELS, layout.origin.name, f"it has {layout.label_role}, and the training file has {role}")
    for index in np.flatnonzero(split.column("labels").is_null()):
        problems.add(NO_LABEL, split.table.place_of(split.rows[index]), "other rows have one")


def check_classes(split: Split, classes: Sequence[str], problems: Problems) -> None:
    unseen = label_counts(split).keys() - set(classes)
    advice = {name: suggest(name, classes, shown=6) for name in sorted(unseen)[:100]}  # Each takes a while to find.
    for place, name in _places_of(split, unseen):
        problems.add(UNSEEN_LABEL, place, f"'{name}' is not a class. {advice.get(name, '')}".rstrip())


def check_spelling(split: Split, problems: Problems) -> None:
    counts = label_counts(split)
    usual = {_bare(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    for place, name in _places_of(split, counts.keys() - usual.values()):
        problems.add(LABEL_SPELLING, place, f"'{name}' is '{usual[_bare(name)]}' elsewhere")


def _bare(label: str) -> str:
    """Without what typing varies. Other signs stay, since they tell C from C++, and 1 from -1."""
    words = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return words.rstrip(" .,;") or words


def _places_of(split: Split, names: Collection[str]) -> Iterator[tuple[str, str]]:
    if names:
        labels = split.column("labels").combine_chunks()
        flat, owners = pc.list_flatten(labels), pc.list_parent_indices(labels).to_numpy()
        for position in _rows_with(flat, list(names)):
            yield split.table.place_of(split.rows[owners[position]]), flat[position].as_py()
