"""Checks of whole splits of conversations, after each row has passed its own."""

from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.checks.shares import MOST_CUT
from framework.errors import SettingError, abridge
from framework.utils.console import log

_FEWEST_ROWS = 20  # Fewer cannot be divided as asked.


def rows_with(fact: str, split: Split) -> NDArray[np.int64]:
    """The rows of the split for which a boolean column of its table holds."""
    rows: NDArray[np.int64] = split.rows[np.asarray(split.column(fact).fill_null(False), bool)]
    return rows


def tell_of_rows(name: str, split: Split, max_length: int, key: str, by_characters: bool) -> None:
    facts = {
        "is_cut": f"are cut short at {max_length:,} tokens ({key})",
        "loses_reasoning": "have reasoning that the chat template leaves out, as most do before the last question",
    }
    if not by_characters:
        facts["is_unknown"] = "have answers with characters that the tokenizer lacks, and that the model cannot write"
    for column, fact in facts.items():
        if len(rows := rows_with(column, split)):
            first = split.table.place_of(rows[0])
            log.warning(f"{len(rows):,} of {len(split):,} rows of {name} {fact}; the first is {first}.")


def unknown_share(name: str, split: Split, is_allowed: bool) -> dict[str, float]:
    """Report the share of answers that hold the unknown token, as T5's do for Chinese or a brace."""
    rows = rows_with("is_unknown", split)
    if (share := len(rows) / len(split)) > MOST_CUT and not is_allowed:
        raise SettingError(
            "dataset.allow_unknown_tokens",
            f"is not set, and {share:.0%} of the {name} split's answers have characters that the tokenizer lacks, as "
            f"{split.table.place_of(rows[0])} has. The model could never write them.\n"
            "Name a model with another tokenizer or, if those characters do not matter, set it to true.",
        )
    return {"unknown_share": share} if share else {}


def check_images_are_read(table: PreparedTable, is_meant: bool) -> None:
    """Notice a table without images, when the model reads images."""
    name, unread = table.layout.origin.name, table.layout.unread
    if is_meant or len(pc.list_flatten(table.columns["images"])):
        return
    if unread:
        raise SettingError(
            "dataset.columns.image",
            f"the model reads images, and no row of {name} has one.\n"
            f"If one of {abridge(unread)} has them, name it. To train on the text alone, set it to null.",
        )
    log.info(f"The model reads images, and no row of {name} has one.")


def check_division(table: PreparedTable, splits: Mapping[str, Split], fractions: Mapping[str, float]) -> None:
    """Rows with one prompt stay together, so a file with few distinct prompts cannot be divided as asked."""
    groups = len(np.unique(table.image_ids))
    if len(table) < _FEWEST_ROWS or table.has("split") or groups >= len(table) / 2:
        return
    for name, fraction in fractions.items():
        share = len(splits.get(name, ())) / len(table)
        if not fraction or fraction / 2 < share < 2 * fraction:
            continue
        problem = (
            f"{name} split has {share:.0%} of the rows, not {fraction:.0%}: {table.layout.origin.name} has "
            f"{groups:,} distinct prompts or images in {len(table):,} rows, and each stays in one split."
        )
        if not share or share > max(0.5, 2 * fraction):
            remedy = f"Check dataset.columns, name a file in dataset.{name}, or set the fraction to 0."
            raise SettingError(f"dataset.{name}_fraction", f"the {problem}\n{remedy}")
        log.info(f"The {problem}")
