"""What a user should know of a table's columns before training on them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from framework.data.tables.cells import folded
from framework.data.tables.rows import Layout
from framework.data.tables.table import Split
from framework.data.tabular.column import Column
from framework.data.tabular.leaks import leaks
from framework.errors import abridge
from framework.utils.console import log

_HEADINGS = {"number": "Numbers", "date": "Dates", "category": "Categories", "text": "Text", "image": "Images"}
_HEADINGS |= {"audio": "Sounds"}


def summary(columns: Sequence[Column], layout: Layout) -> Iterator[str]:
    used = {folded(column.name) for column in columns}
    unread = [name for name in layout.unread if folded(name) not in used]
    roles = ", ".join(f"{role} from {abridge(map(repr, names), 4)}" for role, names in layout.columns.items())
    yield f"Columns: {roles}." + f" Not read: {abridge(unread, 8)}." * bool(unread)
    for kind, heading in _HEADINGS.items():
        if names := [_shown(column) for column in columns if column.kind == kind]:
            yield f"{heading}: {abridge(names, 40)}."


def _shown(column: Column) -> str:
    detail = f"{len(column.values):,}" if column.kind == "category" else column.unit
    return column.name + f" ({detail})" * bool(detail)


def warn_of_doubts(columns: Sequence[Column], doubts: Mapping[str, str], file: str) -> None:
    if sum(bool(re.fullmatch(r"-?\d+[.,]\d+", column.name)) for column in columns) > len(columns) / 2:
        log.warning(f"The columns are named like numbers. If {file} has no header, add one.")
    for name, doubt in doubts.items():
        log.warning(f"The column '{name}' {doubt}. dataset.kinds or dataset.ignore says what is meant.")


def warn_of_unread(columns: Iterable[Column]) -> None:
    for column in columns:
        encoder = "table" if column.input == "row" else column.input
        remedy = "Use model=tabular" if column.input == "row" else f"Add one with model/{encoder}_encoder=NAME"
        log.warning(
            f"The column '{column.name}' is not read, since the model has no {encoder} encoder. {remedy}, give the "
            "column another kind in dataset.kinds, or name it in dataset.ignore."
        )


def warn_of_leaks(columns: Sequence[Column], train: Split, named: Collection[str]) -> None:
    for name, evidence in leaks(columns, train):
        if folded(name) not in map(folded, named):
            log.warning(
                f"The column '{name}' may give the target away: {evidence}. If it will not be known when "
                "predicting, add it to dataset.ignore. Naming it in dataset.kinds ends this warning."
            )
