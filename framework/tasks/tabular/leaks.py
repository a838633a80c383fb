"""Finding a column from which the target can be read off."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import NUMBERS
from framework.tasks.tabular.column import Column
from framework.tasks.tabular.processor import categories_of, numbers_of

_FEWEST_ROWS, _MOST_ROWS, _BINS = 50, 20_000, 32
_CORRELATION, _ERRORS_LEFT = 0.9, 0.03
_EXACT_CORRELATION, _EXACT_SQUARES_LEFT = 0.995, 0.005
_FEW_VALUES = 20  # So few cannot give a real number, however far apart they set the rows.


class Leak(NamedTuple):
    evidence: str
    is_exact: bool  # Or almost. An input that is merely strong is not.


def leaks(columns: Sequence[Column], train: Split) -> Iterator[tuple[str, Leak]]:
    """Yield the name of each column that leaks the target, with the evidence."""
    chosen, role = np.zeros(len(train.table), bool), train.table.layout.label_role
    chosen[train.rows[:: 1 + len(train) // _MOST_ROWS]] = True
    some = Split(train.table, chosen)
    if len(some) < _FEWEST_ROWS or role not in ("label", NUMBERS):
        return
    labels = pc.list_flatten(some.column("labels"))
    targets = labels.cast("float64").to_numpy().reshape(len(some), -1).T if role == NUMBERS else [_codes(labels)]
    numbers, categories = iter(numbers_of(some).T), iter(categories_of(some))
    for column in (column for column in columns if column.width or column.kind == "category"):
        values, *_ = [next(numbers) for _ in range(column.width)] or [_codes(next(categories))]
        reasons = (_evidence(values, bool(column.width), target, role == NUMBERS) for target in targets)
        if found := list(filter(None, reasons)):
            yield column.name, max(found, key=lambda leak: leak.is_exact)


def _codes(values: Any) -> Any:
    return values.combine_chunks().dictionary_encode().indices.to_numpy()


def _evidence(values: Any, are_numbers: bool, target: Any, is_real: bool) -> Leak | None:
    known, strong = ~np.isnan(values), None
    has_many = len(np.unique(values)) > _FEW_VALUES
    if are_numbers and is_real and known.sum() >= _FEWEST_ROWS and values[known].std() and target[known].std():
        ranks = [np.searchsorted(np.sort(own[known]), own[known]) for own in (values, target)]
        if abs(correlation := np.corrcoef(*ranks)[0, 1]) >= _CORRELATION:
            strong = Leak(f"its rank correlation with it is {correlation:.3f}", abs(correlation) >= _EXACT_CORRELATION)
    if are_numbers and has_many and not is_real:
        return _evidence_in_a_measurement(values, target)
    if are_numbers:
        edges: Any = (
            np.unique(np.quantile(values[known], np.linspace(0, 1, _BINS + 1), method="lower")) if known.any() else []
        )
        values = np.searchsorted(edges, values) + 1 + ~known
    left, whole = (_held_out_error(groups, target, is_real) for groups in (values, np.zeros_like(values)))
    if not whole or left > _ERRORS_LEFT * whole or (strong and strong.is_exact):
        return strong
    is_exact = not is_real or left <= (_EXACT_SQUARES_LEFT if has_many else 1e-12) * whole
    return Leak(f"it alone leaves {left / whole:.1%} of the error", is_exact)


def _evidence_in_a_measurement(values: Any, target: Any) -> Leak | None:
    """Classes are often defined by a threshold. A cell that only some classes fill was written after the outcome."""
    filled = np.nan_to_num(values, nan=np.inf)
    distinct, counts = np.unique(filled, return_counts=True)
    is_usual = (filled == distinct[counts.argmax()]).astype(np.int64)
    left, whole = (_held_out_error(groups, target, False) for groups in (is_usual, np.zeros_like(is_usual)))
    if whole and left <= _ERRORS_LEFT * whole:
        return Leak("whether it is empty, or holds its commonest value, tells the class", True)
    return Leak("its order alone sorts the classes", False) if _is_decided_by_thresholds(filled, target) else None


def _is_decided_by_thresholds(values: Any, target: Any) -> bool:
    """Whether rows with the nearest values have one class."""
    shuffled = np.random.RandomState(0).permutation(len(values))  # The file may be sorted by class.
    ordered = target[shuffled[np.argsort(values[shuffled], kind="stable")]]
    changes, by_chance = (np.count_nonzero(np.diff(own)) for own in (ordered, target[shuffled]))
    return bool(by_chance and changes <= _ERRORS_LEFT * by_chance)


def _held_out_error(groups: Any, target: Any, is_real: bool) -> float:
    """Fit each group's mean or commonest class on one half of the rows, and return its error on the other."""
    fits = np.random.RandomState(0).rand(len(groups)) < 0.5
    sizes = np.bincount(groups[fits], minlength=groups.max() + 1)
    if is_real:
        means = np.bincount(groups[fits], target[fits], len(sizes)) / sizes.clip(1)
        return float(((np.where(sizes, means, target.mean())[groups] - target)[~fits] ** 2).sum())
    pairs, counts = np.unique(np.stack([groups[fits], target[fits]]), axis=1, return_counts=True)
    commonest = np.full(len(sizes), -1)
    commonest[pairs[0, counts.argsort()]] = pairs[1, counts.argsort()]  # The last assignment stays.
    return float((commonest[groups] != target)[~fits].sum())
