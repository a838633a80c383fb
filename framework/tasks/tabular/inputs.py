"""A block's inputs, a column at a time.

`Column` says what a cell means. Arrow reads the cells that can mean only one thing, plain numbers and ISO dates, and
gives what `Column` would.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from framework.data.formats.numbers import NumberFormat
from framework.tasks.tabular.blocks import Block, Cells, Faults
from framework.tasks.tabular.column import Column, joined_texts

Numbers = NDArray[np.float64]

_PLAIN_NUMBERS = {".": r"^-?\d{1,30}(\.\d{1,30})?([eE][-+]?\d\d?)?$", ",": r"^-?\d{1,30}(,\d{1,30})?$"}
_ISO_DATE = r"^(19|20|21)\d\d-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6}0{0,3})?)?)?$"


class Inputs(NamedTuple):
    numbers: Numbers  # (rows, numbers), with NaN for a missing one.
    categories: list[pa.Array]
    others: dict[str, list[Any]]  # The text, the image and the sound, where the table has them.


def read_inputs(columns: Sequence[Column], keys: Sequence[str], block: Block, faults: Faults) -> Inputs:
    """`keys` are the columns' names in this file."""
    numbers, categories, texts = [np.zeros((len(block), 0))], [], {}
    others: dict[str, list[Any]] = {}
    for column, key in zip(columns, keys, strict=True):
        cells = block[key]
        if column.kind == "number":
            numbers.append(read_numbers(cells, NumberFormat(column.decimal, column.unit), column.read, faults))
        elif column.kind == "date":
            numbers.append(_completed(cells, _iso_dates(cells), column.read, faults))
        elif column.kind == "category":
            categories.append(pa.array(cells.read(column.read, faults), pa.string()).take(cells.codes))
        elif column.kind == "text":
            texts[column.name] = cells.by_row(cells.read(column.read, faults))
        else:
            others[column.kind] = cells.by_row(cells.read(column.read, faults))
    if texts:
        rows = zip(*texts.values(), strict=True)
        others["text"] = [joined_texts(dict(zip(texts, row, strict=True))) for row in rows]
    return Inputs(np.concatenate(numbers, axis=1), categories, others)


def read_numbers(cells: Cells, format: NumberFormat, read: Callable[[Any], Any], faults: Faults) -> Numbers:
    """Read a column as an array of (rows, 1). `read` gives a list of one number for each cell that is not plain."""
    plain = np.full(len(cells.values), np.nan)
    if format.unit != "%" and (texts := cells.texts) is not None:
        texts = pc.if_else(pc.match_substring_regex(texts, _PLAIN_NUMBERS[format.decimal]), texts, None)
        plain = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
    elif format.unit != "%" and _has_type(cells, pa.types.is_integer, pa.types.is_floating):
        plain = cells.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return _completed(cells, plain[:, None], read, faults)


def _completed(cells: Cells, known: Numbers, read: Callable[[Any], Any], faults: Faults) -> Numbers:
    """`known` has a row for each distinct value. Those that are not finite are read one by one."""
    values, places = known.copy(), np.flatnonzero(~np.isfinite(known[:, 0]))
    for place, numbers in zip(places, cells.read(read, faults, places), strict=True):
        values[place] = np.nan if numbers is None else numbers
    return values[cells.codes]


def _iso_dates(cells: Cells) -> Numbers:
    """The parts of `dates.as_numbers`."""
    values, texts = np.full((len(cells.values), 4), np.nan), cells.texts
    if _has_type(cells, pa.types.is_date32, pa.types.is_timestamp):
        texts = cells.values.cast(pa.string())
    if texts is None:
        return values
    places = np.flatnonzero(pc.match_substring_regex(texts, _ISO_DATE).fill_null(False))
    try:
        times = texts.take(places).cast(pa.timestamp("ns")).cast(pa.timestamp("us"))
    except pa.ArrowInvalid:  # One is no day of the calendar. Reading each by itself names its row.
        return values
    hours = pc.hour(times).to_numpy() + pc.minute(times).to_numpy() / 60
    days = times.cast(pa.int64()).to_numpy() / 1e6 / 86_400
    values[places] = np.stack([days, pc.month(times).to_numpy(), pc.day_of_week(times).to_numpy(), hours], axis=1)
    return values


def _has_type(cells: Cells, *tests: Callable[[pa.DataType], bool]) -> bool:
    return isinstance(cells.values, pa.Array) and any(test(cells.values.type) for test in tests)
