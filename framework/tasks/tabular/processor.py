"""A row's numbers and categories as tensors."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.data.annotations.prepared import Split
from framework.data.formats.cells import folded
from framework.errors import DataError, abridge
from framework.tasks.tabular.categories import category_number, category_numbers
from framework.tasks.tabular.column import Column, read_cells

_MOST_VALUES = 100_000  # A category keeps this many values. Rarer ones count as unseen.
CLIP = 3.0
_OUTLYING = 20  # Times the usual distance from the median.


class TableProcessor:
    """Turns a table's row into scaled `numbers`, their `number_mask`, and `categories`.

    The category 0 stands for a value that training never saw.

    Args:
        columns: The columns, with their scales and categories. The dataset fills it in.
    """

    def __init__(self, columns: list[dict[str, Any]]) -> None:
        self.columns = [Column(**column) for column in columns]
        self._categories = [column for column in self.columns if column.kind == "category"]

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Encode a row. Its text, image and sound are under `inputs`, for other processors to take."""
        given = {folded(str(name)): cell for name, cell in row.items()}
        if missing := [column.name for column in self.columns if folded(column.name) not in given]:
            raise DataError(f"The row has no {abridge(missing)}. For a value that is not known, give None or null.")
        try:
            cells = read_cells(self.columns, [given[folded(column.name)] for column in self.columns])
        except ValueError as error:
            raise DataError(f"The row cannot be used: {error}.") from None
        numbers = [category_number(value, known) for known, value in zip(self._numbers, cells.categories, strict=True)]
        entries = self._entries(np.array([cells.numbers]), np.array([numbers], np.int64))
        return {name: values[0] for name, values in entries.items()} | {"inputs": cells.inputs}

    def encode(self, split: Split) -> dict[str, Tensor]:
        """Encode all rows of a split at once."""
        numbers = np.zeros((len(split), len(self._categories)), np.int64)
        for place, (known, cells) in enumerate(zip(self._numbers, categories_of(split), strict=True)):
            coded = cells.combine_chunks().dictionary_encode()
            own = [category_number(value, known) for value in coded.dictionary.to_pylist()]
            numbers[:, place] = np.array(own)[coded.indices.to_numpy()]
        return self._entries(numbers_of(split), numbers)

    def export_arguments(self) -> dict[str, Any]:
        return {"columns": [column.model_dump(exclude_defaults=True) for column in self.columns]}

    def _entries(self, numbers: NDArray[np.float64], categories: NDArray[np.int64]) -> dict[str, Tensor]:
        centres, scales = self._statistics
        scaled = np.nan_to_num((numbers - centres) / scales).clip(-1e9, 1e9)
        bounded = scaled / np.hypot(1, scaled / CLIP)  # An outlier keeps its order, and loses its size.
        own = {"numbers": bounded.astype(np.float32), "number_mask": ~np.isnan(numbers), "categories": categories}
        return {name: torch.from_numpy(values) for name, values in own.items()}

    @cached_property
    def _statistics(self) -> list[NDArray[np.float64]]:
        return [
            np.array([value for own in self.columns for value in getattr(own, name)]) for name in ("centres", "scales")
        ]

    @cached_property
    def _numbers(self) -> list[dict[str, int]]:
        return [category_numbers(own.values) for own in self._categories]


def numbers_of(split: Split) -> NDArray[np.float64]:
    flat: NDArray[np.float64] = pc.list_flatten(split.column("numbers")).to_numpy()
    return flat.reshape(len(split), len(flat) // len(split))


def categories_of(split: Split) -> list[Any]:
    rows = split.column("categories")
    return [pc.list_element(rows, place) for place in range(len(rows[0]))]


def fitted(columns: Sequence[Column], train: Split, resist_outliers: bool) -> list[dict[str, Any]]:
    """The columns, with each number's median and spread, and each category's values."""
    numbers, categories, found = iter(numbers_of(train).T), iter(categories_of(train)), []
    for column in columns:
        pairs = [_median_and_spread(next(numbers), resist_outliers) for _ in range(column.width)]
        facts: dict[str, Any] = {"centres": [pair[0] for pair in pairs], "scales": [pair[1] for pair in pairs]}
        if column.kind == "category":
            counts = {own["values"]: own["counts"] for own in pc.value_counts(next(categories)).to_pylist()}
            facts["values"] = sorted(sorted(counts, key=lambda value: (-counts[value], value))[:_MOST_VALUES])
        found.append(column.model_copy(update=facts).model_dump(exclude_defaults=True))
    return found


def _median_and_spread(values: NDArray[np.float64], resist_outliers: bool) -> tuple[float, float]:
    if not len(values := values[~np.isnan(values)]):
        return 0.0, 1.0
    least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1], method="lower").tolist()
    if high > low or most == least:
        return median, high - low or 1.0
    # Most cells hold one value. The range of the others serves, unless an outlier has stretched it.
    usual = float(np.quantile(abs(values[values != median] - median), 0.5, method="lower"))
    half_range = (most - least) / 2
    return median, usual if resist_outliers and half_range > _OUTLYING * usual else half_range
