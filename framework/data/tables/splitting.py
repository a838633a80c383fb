"""Which rows of which table make each split."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from framework.data.builder import SPLITS, held_out_count
from framework.data.folds import Fold, refuse_given_val
from framework.data.tables.table import Split, Table


def fractions_for(named: Collection[str], val: float, test: float) -> dict[str, float]:
    """What to hold out, given the splits that have files. A test split only where one file is all there is."""
    if len(named) == 1:
        return {"val": val, "test": test}
    return {} if "val" in named else {"val": val}


def divide(table: Table, fractions: Mapping[str, float], fold: Fold | None = None) -> dict[str, Split]:
    """The training file's rows: by its `split` column, and with `fractions` held out for the splits that it lacks.

    All rows about one image stay together, and a hash of its name says where, whatever the seed and the rows' order.
    """
    chosen = {"train": np.ones(len(table), bool)}
    if table.has("split"):
        masks = {name: np.asarray(pc.equal(table.columns["split"], name).fill_null(False)) for name in SPLITS}
        chosen = {name: mask for name, mask in masks.items() if mask.any() or name == "train"}
        fractions = {name: part for name, part in fractions.items() if name == "val" and name not in chosen}
        refuse_given_val(fold, "val" in chosen)
    if any(fractions.values()):
        _hold_out(chosen, table.image_ids, fractions)
    if fold:
        pool = chosen["train"] | chosen.get("val", False)
        images = np.unique(table.image_ids[pool])
        chosen["val"] = pool & np.isin(table.image_ids, images[fold.mask(len(images))])
        chosen["train"] = pool & ~chosen["val"]
    return {name: Split(table, mask) for name, mask in chosen.items()}


def _hold_out(chosen: dict[str, Any], image_ids: Any, fractions: Mapping[str, float]) -> None:
    images = np.unique(image_ids[chosen["train"]])
    total = len(images)
    for name, fraction in fractions.items():
        if (count := held_out_count(fraction, total, len(images))) > 0:
            chosen[name] = chosen["train"] & (image_ids >= images[-count])
            chosen["train"], images = chosen["train"] & ~chosen[name], images[:-count]
