"""What a user should know of conversations before training on them."""

from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from framework.data.tables.cells import folded
from framework.data.tables.table import Split, Table
from framework.errors import abridge
from framework.utils.console import log

_NOTABLE = 0.05  # A share of a split.
_FEWEST_ROWS = 20  # Fewer cannot be divided as asked.


def warn_of_rows(name: str, split: Split, max_length: int, by_characters: bool) -> None:
    facts = {
        "is_cut": f"are cut short at {max_length:,} tokens (dataset.max_length)",
        "is_changed": "have text that the chat template (dataset.template) leaves out, such as reasoning",
        "is_unknown": "have answers with characters that the tokenizer lacks, and that the model cannot write",
    }
    for column in list(facts)[: 2 if by_characters else 3]:
        if len(rows := split.rows[np.asarray(split.column(column).fill_null(False), bool)]):
            first = split.table.place_of(rows[0])
            log.warning(f"{len(rows):,} of {len(split):,} rows of {name} {facts[column]}; the first is {first}.")


def warn_of_overlap(name: str, split: Split, train: Split) -> None:
    if (shared := np.isin(split.column("prompt_id"), train.column("prompt_id")).mean()) >= _NOTABLE:
        log.warning(f"{shared:.0%} of the {name} split's rows have a prompt that is also trained on.")


def warn_of_unread(table: Table, reads_images: bool) -> None:
    name, unread = table.layout.origin.name, table.layout.unread
    if reads_images and not len(pc.list_flatten(table.columns["images"])):
        others = f" If one of {abridge(unread)} has them, name it in dataset.columns.image." * bool(unread)
        log.warning(f"The model reads images, and no row of {name} has one.{others}")
    if "tools" in map(folded, unread):
        log.warning(
            f"The column 'tools' of {name} is not given to the template. Write the tools into the system prompt."
        )


def warn_of_shares(table: Table, splits: Mapping[str, Split], fractions: Mapping[str, float]) -> None:
    for name, fraction in fractions.items() if len(table) >= _FEWEST_ROWS and not table.has("split") else ():
        share, groups = len(splits.get(name, ())) / len(table), len(np.unique(table.image_ids))
        if fraction and groups < len(table) / 2 and not fraction / 2 < share < 2 * fraction:
            log.warning(
                f"The {name} split has {share:.0%} of the rows, not {fraction:.0%}: {table.layout.origin.name} has "
                f"{groups:,} distinct prompts or images in {len(table):,} rows, and each stays in one split. Check the "
                f"columns, or name a file in dataset.{name}."
            )
