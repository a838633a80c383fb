"""A table beside the columns that a model's weights were trained on."""

from collections.abc import Collection, Sequence

import pyarrow.compute as pc

from framework.data.annotations.prepared import Split
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import folded
from framework.errors import SettingError, abridge
from framework.tasks.tabular.categories import category_number, category_numbers
from framework.tasks.tabular.column import Column
from framework.tasks.tabular.processor import categories_of
from framework.utils.console import log

NEW_CATEGORIES = Kind(
    "Categories that cannot be learnt",
    "Train without checkpoint.init_from, or set dataset.check_columns=false to read them all as one unknown category.",
)
_MOST_NEW = 0.25  # This is a share of the rows.


def as_trained(found: Sequence[Column], trained: Sequence[Column], targets: Collection[str]) -> list[Column]:
    """The same columns, in the trained model's order and units."""
    if inputs := [column.name for column in trained if folded(column.name) in map(folded, targets)]:
        raise SettingError("dataset.target", f"'{inputs[0]}' is an input of the trained model.")
    own = {_described(column): column for column in found}
    if odd := sorted(own.keys() ^ map(_described, trained)):
        raise SettingError(
            "checkpoint.init_from",
            f"was trained on other columns: they differ in {abridge(odd, 6)}.\n"
            "Match them with dataset.ignore and dataset.kinds, or take other parts with checkpoint.init_mapping.",
        )
    return [own[_described(column)].model_copy(update={"unit": column.unit}) for column in trained]


def check_new_categories(trained: Sequence[Column], train: Split, problems: Problems) -> None:
    """A category that the trained model lacks stays a vector of zeros, which a few rows can bear."""
    categories = [column for column in trained if column.kind == "category"]
    for column, cells in zip(categories, categories_of(train), strict=True):
        known, counts = category_numbers(column.values), pc.value_counts(cells).to_pylist()
        new = {own["values"]: own["counts"] for own in counts if not category_number(own["values"], known)}
        detail = f"checkpoint.init_from has no embedding for {abridge(sorted(new), 4)} in '{column.name}'"
        if (share := sum(new.values()) / len(train)) > _MOST_NEW:
            problems.add(
                NEW_CATEGORIES, train.table.layout.origin.name, f"{detail}, which {share:.0%} of the rows have"
            )
        elif new:
            log.warning(f"{detail}.")


def _described(column: Column) -> str:
    return f"{folded(column.name)} ({column.kind})"
