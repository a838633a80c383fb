"""Which rows of which table make each split."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.builder import SPLITS, held_out_count
from framework.data.checks.repeats import distinct
from framework.data.folds import Fold, refuse_given_val


def fractions_for(named: Collection[str], val: float, test: float) -> dict[str, float]:
    """What to hold out, given the splits that have files. A test split only where one file is all there is."""
    if len(named) == 1:
        return {"val": val, "test": test}
    return {} if "val" in named else {"val": val}


def divide(
    table: PreparedTable, fractions: Mapping[str, float], fold: Fold | None = None, groups: Any = None
) -> dict[str, Split]:
    """The training file's rows: by its `split` column, and with `fractions` held out for the splits that it lacks.

    The rows of a group stay together, and its hash says where, whatever the seed and the rows' order. Without `groups`,
    that is the hash of each row's image name, text or id.
    """
    by_content, groups = groups is not None, table.image_ids if groups is None else groups
    chosen = {"train": np.ones(len(table), bool)}
    if table.has("split"):
        masks = {name: np.asarray(pc.equal(table.columns["split"], name).fill_null(False)) for name in SPLITS}
        chosen = {name: mask for name, mask in masks.items() if mask.any() or name == "train"}
        fractions = {name: part for name, part in fractions.items() if name == "val" and name not in chosen}
        refuse_given_val(fold, "val" in chosen)
    if any(fractions.values()):
        _hold_out(chosen, groups, fractions)
    if fold:
        pool = chosen["train"] | chosen.get("val", False)
        hashes, places = np.unique(groups[pool], return_inverse=True)
        chosen["val"] = pool.copy()
        chosen["val"][pool] = (fold.stretch if by_content else fold.mask)(len(hashes))[places]
        chosen["train"] = pool & ~chosen["val"]
    return {name: Split(table, mask) for name, mask in chosen.items()}


def _hold_out(chosen: dict[str, Any], groups: Any, fractions: Mapping[str, float]) -> None:
    left = distinct(groups[chosen["train"]])
    total = len(left)
    for name, fraction in fractions.items():
        if (count := held_out_count(fraction, total, len(left))) > 0:
            chosen[name] = chosen["train"] & (groups >= left[-count])
            chosen["train"], left = chosen["train"] & ~chosen[name], left[:-count]
