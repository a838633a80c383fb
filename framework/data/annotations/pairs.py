"""What is special about rows with two texts or two images: their columns' names, and pairs that have no label."""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import AnnotatedRow
from framework.data.formats.cells import folded
from framework.data.formats.layout import Records

Pair = tuple[str, str]

_NUMBERED = (("0", "1"), ("_0", "_1"), ("1", "2"), ("_1", "_2"), ("_a", "_b"), ("", "2"), ("", "_2"))
# Well-known sets keep their two inputs under these names.
PAIRS: dict[str, tuple[Pair, ...]] = {
    "text": (
        *((first, "hypothesis") for first in ("premise", "context", "text")),
        *(("question", second) for second in ("sentence", "passage", "context", "paragraph")),
        *(("query", second) for second in ("passage", "document", "doc", "text")),
        ("claim", "evidence"),
        ("#1_string", "#2_string"),
        *((stem + first, stem + second) for stem in ("sentence", "question", "text") for first, second in _NUMBERED),
    ),
    "image": (
        *((stem + first, stem + second) for stem in ("image", "img") for first, second in _NUMBERED),
        *((form.format(first), form.format(second)) for form in ("{}_image", "image_{}", "{}")
          for first, second in (("left", "right"), ("before", "after"))),
    ),
}  # fmt: skip
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "relevance")
LABELS_OF_PAIRS = ("gold_label", "is_duplicate", "quality", *SCORES)
SECOND_TEXTS = {"answer", "response", "reply", *(name for pair in PAIRS["text"] for name in pair)}

_UNDECIDED = ("-", "-1")  # SNLI and MNLI mark so the pairs on which their annotators did not agree.
_FEWEST_WORDS = 4  # A column of categories or names has fewer.
_NLVR2_ID = re.compile(r"((train|dev|test[12])-\d+-\d+)-\d+")


def known_pair(role: str, present: Collection[str], taken: str | None, is_named: bool) -> Pair | None:
    """Find a pair among folded names. It holds the column that `role` has `taken`, first if the config named that."""
    pairs = [(taken or role, f"{role}_pair"), *PAIRS[role]]
    found = [pair for pair in pairs if pair[0] != pair[1] and all(name in present for name in pair)]
    fitting = [pair for pair in found if taken in (None, pair[0])]
    return next(iter(fitting or [pair for pair in found if taken == pair[1] and not is_named]), None)


def holds_sentences(name: str, records: Sequence[Mapping[str, Any]]) -> bool:
    return median(len(own.split()) if isinstance(own := row.get(name), str) else 0 for row in records) >= _FEWEST_WORDS


def is_total(row: AnnotatedRow) -> bool:
    """Below a sheet's scored pairs, a sum or a mean has at most a word or two, in one of the texts' columns."""
    if row.text is None or row.text_pair is None or not row.labels:
        return False
    fewer, more = sorted(len(text.split()) for text in (row.text, row.text_pair))
    return not fewer and more <= 2


def without_withheld_scores(split: Split) -> Split:
    """GLUE's test files give every pair the score -1."""
    if split.is_labelled and pc.unique(pc.list_flatten(split.column("labels"))).to_pylist() == [repr(-1.0)]:
        split = copy(split)
        split.is_labelled = False
    return split


def why_scores(counts: Mapping[str, int], column: str) -> str | None:
    """Say why the labels of pairs seem to be scores, though they take too few values to show it by their number."""
    if len(counts) < 3 or not all(re.fullmatch(r"-?\d*[.,]?\d+", name) for name in counts):
        return None
    if folded(column) in SCORES or not all(name.lstrip("-").isdigit() for name in counts):
        return f"'{column}' holds scores. To predict them, set objective=regression"
    return None


def without_undecided(counts: Mapping[str, int]) -> dict[str, int]:
    """Leave out of the training labels those that stand for no class. Beside 0 and 1 alone, -1 is a class."""
    others = {name: count for name, count in counts.items() if name not in _UNDECIDED}
    is_rare = others.keys() - {"0", "1"} and counts.get("-1", 0) < min(others.values())
    marks = {"-": "+" not in counts, "-1": is_rare and "-2" not in counts}
    return {name: count for name, count in counts.items() if not marks.get(name)}


def decided(split: Split, classes: Collection[str]) -> Split:
    """Return the rows whose label is no such mark. A split that has only marks keeps its rows, and has no labels."""
    marks: list[str | None] = [mark for mark in _UNDECIDED if mark not in classes]
    if split.table.layout.origin.unit == "row":  # Hugging Face's -1 has been read as no label already.
        marks.append(None)
    labels = pc.list_element(split.column("labels"), 0)
    is_marked = np.asarray(pc.is_in(labels, pa.array(marks, pa.string())))
    if not is_marked.any():
        return split
    chosen = np.zeros(len(split.table), bool)
    chosen[split.rows] = True if is_marked.all() else ~is_marked
    own = Split(split.table, chosen)
    own.is_labelled &= not is_marked.all()
    return own


def with_nlvr2_images(records: Records, folder: Path) -> Records:
    """NLVR2's own files name no image. Its archives unpack to `images/train/DIRECTORY`, `dev` and `test1`."""
    for place, record in records:
        if "left_url" in record and (parts := _NLVR2_ID.fullmatch(str(record.get("identifier")))):
            inner = f"{parts[2]}/{record['directory']}" if "directory" in record else parts[2]
            starts = (f"{top}{own}/" for own in (inner, parts[2]) for top in ("images/", ""))
            stems = [start + parts[1] for start in (*starts, "")]
            stem = next((stem for stem in stems if (folder / f"{stem}-img0.png").exists()), stems[parts[2] != "train"])
            record = {"id": parts[0], "image": f"{stem}-img0.png", "image_pair": f"{stem}-img1.png"} | record
        yield place, record
