"""What a user should know of a table before training on it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.annotations.samples import Samples
from framework.data.checks.repeats import distinct
from framework.data.checks.shares import MOST_CUT
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout
from framework.data.processors import video_io
from framework.data.processors.audio import AudioProcessor
from framework.data.processors.audio_io import seconds_of
from framework.data.processors.text import TextProcessor
from framework.errors import SettingError, abridge
from framework.utils.console import log, number

_TEXTS_TRIED = 1000
_ADDED_TOKENS = 8  # More than a tokenizer puts around a text or a pair.
_TRIED = 50
_LEEWAY = 1.05  # Clips of "30 seconds" are often a little longer.


def column_note(layout: Layout, roles: Collection[str]) -> str:
    used = {role: names for role, names in layout.columns.items() if role in roles}
    unread = [*(name for role, names in layout.columns.items() if role not in used for name in names), *layout.unread]
    note = ", ".join(f"{role} from {abridge(map(repr, names), 4)}" for role, names in used.items())
    if not note:
        return ""
    return f"{note}. Not read: {abridge(unread, 8)}." if unread else f"{note}."


def share_of_cut_texts(samples: Samples, processor: TextProcessor) -> float:
    """A token takes a byte or more, so short texts need no look. Of very many long ones, some stand for all."""
    split = samples.split
    sizes = sum(pc.binary_length(split.table.columns[name]).fill_null(0).to_numpy() for name in ("text", "text_pair"))
    long = split.rows[np.asarray(sizes)[split.rows] + _ADDED_TOKENS > processor.max_length]
    if not len(long):
        return 0.0
    tried = np.random.RandomState(0).permutation(long)[:_TEXTS_TRIED]
    return float(np.mean([processor.cuts(samples.text_of(int(row))) for row in tried]) * len(long) / len(split))


def compare_targets(names: Sequence[str], trained: Sequence[str]) -> None:
    """A model's scores stand for its targets by their places."""
    if list(map(folded, names)) == list(map(folded, trained)):
        return
    remedy = "Name the same targets, in that order. If a column has only been renamed, give it its old name."
    raise SettingError(
        "model", f"was trained to predict {abridge(trained)}, and is scored on {abridge(names)}. {remedy}"
    )


def warn_of_share(name: str, split: Split, fraction: float, hashes: Any) -> None:
    """Rows about one image or text stay together, so a few large groups cannot be divided as asked."""
    table = split.table
    groups, share = len(distinct(table.image_ids if hashes is None else hashes)), len(split) / len(table)
    if groups < len(table) / 2 and not fraction / 2 < share < 2 * fraction:
        subject = f"{_subject(table)}s"
        log.warning(
            f"The {name} split has {share:.0%} of the rows, not {fraction:.0%}: {table.layout.origin.name} has "
            f"{groups:,} distinct {subject} in {len(table):,} rows, and each stays in one split. Check the column, or "
            f"name a file in dataset.{name}."
        )


def share_of_trained_images(split: Split, train: Split) -> dict[str, float]:
    """Measure how many of a split's rows are about images that were trained on, which may be intended."""
    shared = np.isin(split.table.image_ids[split.rows], train.table.image_ids[train.rows])
    return {"trained_image_share": float(shared.mean())} if shared.any() else {}


def _subject(table: PreparedTable) -> str:
    if table.has_input("video"):
        return "video"
    if table.has_input("image") or table.has_input("audio"):
        return "image" if table.has_input("image") else "sound"
    return "input" if table.has("numbers") else "text"


def sounds_note(train: Samples) -> str:
    lengths = _lengths(train)
    shortest, longest = number(float(lengths.min()), 2), number(float(lengths.max()), 3)
    return f"Sounds: from {shortest} to {longest} seconds, among {len(lengths)} of them."


def videos_note(train: Samples, frames: int) -> str:
    lengths = [video_io.seconds_of(train.clip(index)) for index in _tried(train)]
    span = f"from {number(min(lengths), 2)} to {number(max(lengths), 3)} seconds, among {len(lengths)} of them"
    return f"Clips: {span}. The model sees {frames} frames of each."


def cut_sounds(split: str, samples: Samples, processor: AudioProcessor) -> dict[str, float]:
    """Measure the share of sounds that are cut, and refuse a large one unless the config has set the length."""
    share = float(np.mean(_lengths(samples) > _LEEWAY * processor.max_seconds))
    if share > MOST_CUT and not processor.has_chosen_length:
        raise SettingError(
            "dataset.audio_processor.max_seconds",
            f"about {share:.0%} of the {split} split's sounds would be cut at {processor.max_seconds:g} seconds.\n"
            f"Set it to a length that holds them, if the model takes that, or to {processor.max_seconds:g} if a part "
            "of each is enough.",
        )
    return {"cut_sound_share": share} if share else {}


def _lengths(samples: Samples) -> NDArray[np.float64]:
    return np.array([seconds_of(samples.sound(index)) for index in _tried(samples)])


def _tried(samples: Samples) -> list[int]:
    return sorted(np.random.RandomState(0).permutation(len(samples))[:_TRIED].tolist())
