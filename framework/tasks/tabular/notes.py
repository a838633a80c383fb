"""What was understood of a table's columns."""

from collections.abc import Iterator, Sequence

from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout
from framework.errors import abridge
from framework.tasks.tabular.column import Column

_HEADINGS = {"number": "Numbers", "date": "Dates", "category": "Categories", "text": "Text", "image": "Images"}
_HEADINGS |= {"audio": "Sounds"}


def summary(columns: Sequence[Column], layout: Layout) -> Iterator[str]:
    used = {folded(column.name) for column in columns}
    unread = [name for name in layout.unread if folded(name) not in used]
    roles = ", ".join(f"{role} from {abridge(map(repr, names), 4)}" for role, names in layout.columns.items())
    yield f"Columns: {roles}." + (f" Not read: {abridge(unread, 8)}." if unread else "")
    for kind, heading in _HEADINGS.items():
        if names := [_shown(column) for column in columns if column.kind == kind]:
            yield f"{heading}: {abridge(names, 40)}."


def _shown(column: Column) -> str:
    detail = f"{len(column.values):,}" if column.kind == "category" else column.unit
    return f"{column.name} ({detail})" if detail else column.name
