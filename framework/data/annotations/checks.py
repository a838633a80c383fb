"""The checks of a table whose rows could all be read, by file and line."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.pairs import why_scores
from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.annotations.rows import Source
from framework.data.annotations.video_checks import check_videos
from framework.data.builder import ANYTHING
from framework.data.checks import labels
from framework.data.checks.images import image_problems, in_threads
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import folded
from framework.data.processors import audio_io
from framework.data.processors.image_io import SUFFIXES

DUPLICATE_ID = Kind("Duplicate ids", "Give each row its own, or number the rows with dataset.columns.id=null.")
BAD_FEATURES = Kind("Missing region features", "Check dataset.features, the folder that holds them.")
BAD_SOUND = Kind("Missing or unreadable sounds", "Replace or remove them. Paths in a table start from dataset.audio.")
NO_LABEL = Kind(
    "Rows without a label",
    "Label all rows of a split or, in val and test, none. NA, #N/A, nan and NULL count as none, unless "
    "dataset.classes lists them.",
)
OTHER_LABELS = Kind("Labels of another kind", "Use the same column in every file.")

_FEATURE_SUFFIXES = (".npy", ".npz")
Files = dict[str, dict[str, str]]  # Column -> a name in the table -> the file's own.


def check_table(
    table: PreparedTable, source: Source, inputs: Collection[str], max_value: float | None, problems: Problems
) -> Files:
    """Return the files that were found under another name than the table's."""
    if not table.layout.origin.parts:  # Each shard may number its own.
        _check_ids(table, problems)
    found: Files = {}
    if "features" in inputs or (ANYTHING in inputs and table.has("features")):
        found["features"] = _check_features(table, source.features, problems)
    for role in (role for role in ("image", "image_pair") if role in inputs):
        found[role] = _check_images(table, role, source.images, max_value, problems)
    if "audio" in inputs or (ANYTHING in inputs and table.has_input("audio")):
        found["audio"] = _check_sounds(table, source.folders["audio"], problems)
    if table.has_input("video") and {"video", ANYTHING} & {*inputs}:
        needs_sound = "audio" in inputs and not table.has_input("audio")
        found["video"] = check_videos(table, source.folders["video"], needs_sound, problems)
    return {column: names for column, names in found.items() if names}


def _check_ids(table: PreparedTable, problems: Problems) -> None:
    codes = table.columns["id"].combine_chunks().dictionary_encode().indices.to_numpy()
    _, first = np.unique(codes, return_index=True)
    for row in np.flatnonzero(first[codes] != np.arange(len(codes))).tolist():
        earlier = f"{table.layout.origin.unit} {table.cell('place', first[codes[row]])}"
        problems.add(DUPLICATE_ID, table.place_of(row), f"'{table.cell('id', row)}' is also the id of {earlier}")


def _check_images(
    table: PreparedTable, role: str, folder: Path, max_value: float | None, problems: Problems
) -> dict[str, str]:
    """Check each file once, however many rows name it."""
    names, find = pc.unique(table.columns[role]).drop_null(), FileFinder(folder, SUFFIXES)
    found = image_problems(len(names), lambda number: find(names[number].as_py()), max_value)
    faults = {names[number].as_py(): (kind, reason) for number, kind, reason in found}
    for row in _rows_with(table.columns[role], list(faults)):
        kind, reason = faults[name := table.cell(role, row)]
        problems.add(kind, table.place_of(row), f"{_shown(folder, name)}: {reason}")
    rows = np.flatnonzero(table.columns[column := f"{role}_bytes"].is_valid())
    for number, kind, reason in image_problems(len(rows), lambda n: table.cell(column, rows[n]), max_value):
        problems.add(kind, table.place_of(rows[number]), reason)
    return find.renamed | _also_relative(names.to_pylist(), find.renamed, folder)


def _check_sounds(table: PreparedTable, folder: Path, problems: Problems) -> dict[str, str]:
    names, find = pc.unique(table.columns["audio"]).drop_null().to_pylist(), FileFinder(folder, audio_io.SUFFIXES)
    last = _last_parts(table)
    reasons = in_threads(len(names), lambda n: sound_problem(lambda: find(names[n]), last.get(names[n])))
    faults = {name: reason for name, reason in zip(names, reasons, strict=True) if reason}
    for row in _rows_with(table.columns["audio"], list(faults)):
        name = table.cell("audio", row)
        problems.add(BAD_SOUND, table.place_of(row), f"{_shown(folder, name)}: {faults[name]}")
    for row in np.flatnonzero(table.columns["audio_bytes"].is_valid()).tolist():
        if reason := sound_problem(functools.partial(table.cell, "audio_bytes", row), table.cell("part", row)):
            problems.add(BAD_SOUND, table.place_of(row), reason)
    return find.renamed


def _last_parts(table: PreparedTable) -> dict[str, list[Any]]:
    """Return each file's part that reaches furthest. If the file holds that part, it holds them all."""
    rows = table.columns.select(["audio", "part"]).drop_null()
    pairs = zip(rows["audio"].to_pylist(), rows["part"].to_pylist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: pair[1][0] + (pair[1][1] or 0)))


def sound_problem(source: Callable[[], audio_io.Sound], part: Sequence[Any] | None = None) -> str | None:
    try:
        audio_io.seconds_of(audio_io.Part(source(), *part or ()))
    except ValueError as error:
        return str(error)
    return None


def _also_relative(names: Sequence[str], renamed: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The absolute paths of files that other rows name from the folder. Both must stay in one split."""
    own = {name: renamed.get(name, name) for name in names}
    if not (absolute := [name for name in names if os.path.isabs(name)]) or len(absolute) == len(names):
        return {}
    relative = {os.path.realpath(folder / path): path for path in own.values() if not os.path.isabs(path)}
    return {name: path for name in absolute if (path := relative.get(os.path.realpath(own[name])))}


def _shown(folder: Path, name: str) -> str:
    return f"{name:.120}" if ":" in name or len(name) > 120 else str(folder / name)


def _check_features(table: PreparedTable, folder: Path, problems: Problems) -> dict[str, str]:
    column = table.columns["features" if table.has("features") else "image"]
    names, find = pc.unique(column).drop_null().to_pylist(), FileFinder(folder, ())

    def file_of(number: int) -> str | None:
        """A cell names the file, or the image that it is named after."""
        path = Path(names[number].replace("\\", "/"))
        if not path.name:
            return None
        options = [str(part.with_suffix(kind)) for part in (path, Path(path.name)) for kind in _FEATURE_SUFFIXES]
        for option in [names[number]] if path.suffix.lower() in _FEATURE_SUFFIXES else options:
            try:
                if find(option).is_file():
                    return find.renamed.get(option, option)
            except ValueError:
                return None
        return None

    files = dict(zip(names, in_threads(len(names), file_of), strict=True))
    for row in _rows_with(column, [name for name, file in files.items() if file is None]):
        problems.add(BAD_FEATURES, table.place_of(row), f"{folder} has no .npy or .npz for {column[row].as_py():.120}")
    return {name: file for name, file in files.items() if file}


def _rows_with(values: Any, wanted: Sequence[str]) -> Iterator[int]:
    return iter(np.flatnonzero(pc.is_in(values, pa.array(wanted, pa.string()))).tolist() if wanted else ())


def label_counts(split: Split) -> dict[str, int]:
    """Count the rows of each label. The labels come in the order of their first rows."""
    counts = pc.value_counts(pc.list_flatten(split.column("labels")))
    return dict(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True))


def check_labelling(split: Split, role: str, problems: Problems) -> None:
    layout = split.table.layout
    if layout.label_role != role:
        problems.add(OTHER_LABELS, layout.origin.name, f"it has {layout.label_role}, and the training file has {role}")
    for index in np.flatnonzero(split.column("labels").is_null()):
        problems.add(NO_LABEL, split.table.place_of(split.rows[index]), "other rows have one")


def check_targets(split: Split, train: Split, problems: Problems) -> None:
    own, trained = split.table.layout, train.table.layout
    if list(map(folded, own.classes or ())) != list(map(folded, trained.classes or ())):
        problems.add(OTHER_LABELS, own.origin.name, f"its targets are {own.classes}, not {trained.classes}")
    elif any(
        len({*pair} - {""}) > 1 or ("%" in pair and "" in pair) for pair in zip(own.units, trained.units, strict=True)
    ):
        problems.add(OTHER_LABELS, own.origin.name, f"its targets' units are {own.units}, not {trained.units}")


def check_classes(split: Split, classes: Sequence[str], problems: Problems) -> None:
    _report(split, labels.UNSEEN_LABEL, labels.unseen_labels(list(label_counts(split)), classes), problems)


def check_found_classes(split: Split, separators: str, problems: Problems, of_pairs: bool = False) -> None:
    """Check the labels of the training rows, where nobody has listed the classes."""
    counts, layout = label_counts(split), split.table.layout
    column = layout.columns.get(layout.label_role or "", ["label"])[0]
    if layout.label_role == "label":
        reason = labels.why_no_classes(counts, column, separators) or (why_scores(counts, column) if of_pairs else None)
    else:
        is_split = (pc.max(pc.list_value_length(split.column("labels"))).as_py() or 0) > 1
        reason = None if is_split else labels.why_not_split(counts, column)
    if reason:
        problems.add(labels.NO_CLASSES, layout.origin.name, reason)
    else:
        _report(split, labels.LABEL_SPELLING, labels.odd_spellings(counts), problems)


def _report(split: Split, kind: Kind, details: Mapping[str, str], problems: Problems) -> None:
    """Each row that has one of these labels."""
    if details:
        lists = split.column("labels").combine_chunks()
        flat, owners = pc.list_flatten(lists), pc.list_parent_indices(lists).to_numpy()
        for position in _rows_with(flat, list(details)):
            problems.add(kind, split.table.place_of(split.rows[owners[position]]), details[flat[position].as_py()])
