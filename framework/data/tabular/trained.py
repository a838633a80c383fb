"""A table beside the columns that a model's weights were trained on."""

from collections.abc import Collection, Sequence

from framework.data.tables.cells import folded
from framework.data.tables.table import Split
from framework.data.tabular.column import Column
from framework.data.tabular.processor import categories_of
from framework.errors import SettingError, abridge
from framework.utils.console import log


def as_trained(found: Sequence[Column], trained: Sequence[Column], targets: Collection[str]) -> list[Column]:
    """The same columns, in the trained model's order and units."""
    for column in (column for column in trained if folded(column.name) in map(folded, targets)):
        raise SettingError("dataset.target", f"'{column.name}' is an input of the trained model.")
    own = {_described(column): column for column in found}
    if odd := sorted(own.keys() ^ map(_described, trained)):
        raise SettingError(
            "checkpoint.init_from",
            f"was trained on other columns: they differ in {abridge(odd, 6)}.\n"
            "Match them with dataset.ignore and dataset.kinds, or take other parts with checkpoint.init_mapping.",
        )
    return [own[_described(column)].model_copy(update={"unit": column.unit}) for column in trained]


def warn_of_new_categories(trained: Sequence[Column], train: Split) -> None:
    categories = [column for column in trained if column.kind == "category"]
    for column, cells in zip(categories, categories_of(train), strict=True):
        if new := sorted(set(cells.unique().to_pylist()) - set(column.values)):
            log.warning(f"checkpoint.init_from has no embedding for {abridge(new, 4)} in '{column.name}'.")


def _described(column: Column) -> str:
    return f"{folded(column.name)} ({column.kind})"
