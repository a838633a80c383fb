"""What a user should know of a table before training on it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from framework.data.processors.audio_io import seconds_of
from framework.data.tables.cells import folded
from framework.data.tables.rows import Layout
from framework.data.tables.samples import Samples
from framework.data.tables.table import Split, Table
from framework.errors import SettingError, abridge
from framework.utils.console import log

_TEXTS_TRIED, _SOUNDS_TRIED = 200, 50
_NOTABLE = 0.05  # A share of a split.


def column_note(layout: Layout, roles: Collection[str]) -> str:
    used = {role: names for role, names in layout.columns.items() if role in roles}
    unread = [*(name for role, names in layout.columns.items() if role not in used for name in names), *layout.unread]
    note = ", ".join(f"{role} from {abridge(map(repr, names), 4)}" for role, names in used.items())
    return note and f"{note}." + f" Not read: {abridge(unread, 8)}." * bool(unread)


def cut_texts_note(train: Split, processor: Any) -> list[str]:
    rows = train.rows[:: -(-len(train) // _TEXTS_TRIED)]
    if not hasattr(processor, "cuts"):
        return []
    share = np.mean([processor.cuts(train.table.cell("text", row) or "") for row in rows])
    return [f"About {share:.0%} of the texts are cut at dataset.text_processor.max_length."] * bool(share >= _NOTABLE)


def sounds_note(train: Samples, max_seconds: float) -> list[str]:
    lengths = np.array(
        [seconds_of(train.file("audio", n)) for n in range(0, len(train), -(-len(train) // _SOUNDS_TRIED))]
    )
    note = f"Sounds: from {lengths.min():.2g} to {lengths.max():.3g} seconds, among {len(lengths)} of them."
    share = (lengths > max_seconds).mean()
    return [note + f" About {share:.0%} are cut at dataset.audio_processor.max_seconds, {max_seconds:g}." * bool(share)]


def compare_targets(names: Sequence[str], trained: Sequence[str]) -> None:
    """A model's scores stand for its targets by their places."""
    if list(map(folded, names)) == list(map(folded, trained)):
        return
    problem = f"was trained to predict {abridge(trained)}, and is scored on {abridge(names)}."
    if len(names) + len(trained) > 2:
        raise SettingError("model", f"{problem} Name the same targets, in that order.")
    log.warning(f"The model {problem}")


def warn_of_share(name: str, split: Split, fraction: float) -> None:
    """Rows about one image or text stay together, so a few large groups cannot be divided as asked."""
    table = split.table
    groups, share = len(np.unique(table.image_ids)), len(split) / len(table)
    if groups < len(table) / 2 and not fraction / 2 < share < 2 * fraction:
        subject = f"{_subject(table)}s"
        log.warning(
            f"The {name} split has {share:.0%} of the rows, not {fraction:.0%}: {table.layout.origin.name} has "
            f"{groups:,} distinct {subject} in {len(table):,} rows, and each stays in one split. Check the column, or "
            f"name a file in dataset.{name}."
        )


def warn_of_overlap(name: str, split: Split, train: Split) -> None:
    if split.table.has("numbers") and _subject(split.table) == "text":  # Its rows are told apart by their ids alone.
        return
    shared = np.isin(split.table.image_ids[split.rows], train.table.image_ids[train.rows])
    if shared.mean() >= _NOTABLE:
        subject = {"image": "an image"}.get(name_of := _subject(split.table), f"a {name_of}")
        log.warning(f"{shared.mean():.0%} of the {name} split's rows have {subject} that is also trained on.")


def _subject(table: Table) -> str:
    return "image" if table.has_input("image") else "sound" if table.has_input("audio") else "text"
