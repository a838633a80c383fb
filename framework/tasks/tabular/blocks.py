"""Many rows of a table at once, by column. What a cell means is worked out once for each distinct value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framework.data.formats.layout import Records

Faults = dict[int, str]  # Row of a block -> the first thing that is wrong with it.

_CELLS_AT_ONCE, _MOST_ROWS, _FEWEST_ROWS = 2**17, 2**14, 2**10


@dataclass(frozen=True)
class Cells:
    """One column of a block."""

    values: Any  # The distinct ones, in the order of their first rows: an Arrow array or, of mixed types, a list.
    codes: NDArray[np.integer[Any]]  # For each row, its place among them.

    @classmethod
    def of_array(cls, array: pa.Array) -> "Cells":
        if pa.types.is_nested(array.type) or pa.types.is_null(array.type) or pa.types.is_float16(array.type):
            return cls.of_list(array.to_pylist())
        coded = array.dictionary_encode(null_encoding="encode")
        return cls(coded.dictionary, coded.indices.to_numpy())

    @classmethod
    def of_list(cls, cells: Sequence[Any]) -> "Cells":
        kinds = set(map(type, cells)) - {type(None)}
        if len(kinds) == 1 and (kind := {str: pa.large_string(), int: pa.int64(), float: pa.float64()}.get(*kinds)):
            try:
                return cls.of_array(pa.array(cells, kind))
            except (UnicodeEncodeError, OverflowError):  # Half of a character, or a number of over 64 bits.
                pass
        places: dict[Any, int] = {}
        keys = [id(cell) if isinstance(cell, list | dict) else (type(cell), cell) for cell in cells]
        codes = np.array([places.setdefault(key, len(places)) for key in keys], np.int64)
        return cls(list(dict(zip(keys, cells, strict=True)).values()), codes)

    @property
    def texts(self) -> pa.Array | None:
        """The values, if all are texts."""
        is_text = isinstance(self.values, pa.Array) and self.values.type in (pa.string(), pa.large_string())
        return self.values if is_text else None

    def listed(self, places: Any = None) -> list[Any]:
        """The values, or those at some places, as Python's."""
        if isinstance(self.values, list):
            return self.values if places is None else [self.values[place] for place in places]
        return list((self.values if places is None else self.values.take(places)).to_pylist())

    def read(self, function: Callable[[Any], Any], faults: Faults, places: Any = None) -> list[Any]:
        """What `function` makes of each value. Where it raises ValueError, that is None, and its rows get a fault."""
        results, errors = [], {}
        for number, value in enumerate(self.listed(places)):
            try:
                results.append(function(value))
            except ValueError as error:
                results.append(None)
                errors[number if places is None else int(places[number])] = str(error)
        for row in np.flatnonzero(np.isin(self.codes, list(errors))).tolist() if errors else ():
            faults.setdefault(row, errors[self.codes[row]])
        return results

    def by_row(self, results: Sequence[Any]) -> list[Any]:
        return list(map(results.__getitem__, self.codes.tolist()))


@dataclass(frozen=True)
class Block:
    places: NDArray[np.int64]  # Each row's line or number.
    columns: dict[str, Cells]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> Cells:
        """The records of JSON may all lack a column that others have."""
        return self.columns.get(name) or Cells([None], np.zeros(len(self), np.int64))

    def records(self, count: int | None = None) -> list[dict[str, Any]]:
        columns = [cells.listed(cells.codes[:count]) for cells in self.columns.values()]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def together(self, names: Sequence[str]) -> Cells:
        """Some columns as one, whose values are records."""
        codes = np.zeros(len(self), np.int64)
        first: Any = codes[:1]
        for name in names:
            _, first, codes = np.unique(codes * len(self) + self[name].codes, return_index=True, return_inverse=True)
        columns = [self[name].listed(self[name].codes[first]) for name in names]
        return Cells([dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)] or [{}], codes)


def blocks_of_records(records: Records) -> Iterator[Block]:
    while first := list(islice(records, 1)):
        count = min(_MOST_ROWS, max(_FEWEST_ROWS, _CELLS_AT_ONCE // (len(first[0][1]) or 1)))
        places, rows = zip(*first, *islice(records, count - 1), strict=True)
        columns = {name: Cells.of_list(_column(rows, name)) for name in dict.fromkeys(chain.from_iterable(rows))}
        yield Block(np.array(places, np.int64), columns)


def blocks_of_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[Block]:
    start = 1
    for batch in filter(len, batches):
        columns = {name: Cells.of_array(batch[name]) for name in batch.schema.names}
        yield Block(np.arange(start, start + len(batch)), columns)
        start += len(batch)


def _column(rows: Sequence[dict[str, Any]], name: str) -> list[Any]:
    try:
        return list(map(itemgetter(name), rows))
    except KeyError:
        return [row.get(name) for row in rows]
