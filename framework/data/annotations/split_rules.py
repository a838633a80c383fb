"""`dataset.splits`: conditions such as `id % 5 == 0`, which are read as Python's and never run as code."""

import ast
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Literal

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_label, folded
from framework.data.formats.dates import read_date
from framework.data.formats.numbers import is_missing, written
from framework.errors import SettingError

Rules = dict[Literal["val", "test"], str | None]

NO_MATCH = Kind("Rules that choose no row, or all", "Correct dataset.splits.")
_LONGEST = 2000  # Characters.
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv},
    **{ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items},
}
_OTHER_NODES = (ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Compare, ast.BinOp, ast.BoolOp, ast.UnaryOp)
_ALLOWED = (*_OPERATORS, *_OTHER_NODES, ast.And, ast.Or, ast.Not, ast.USub)
_EXAMPLE = "Write a condition such as 'id % 5 == 0', or \"year > 2013 and make in ['Audi', 'BMW']\"."


class SplitRules:
    """A row that meets none, or lacks a value that is compared, is trained on. Letter case does not count."""

    def __init__(self, rules: Rules) -> None:
        self._trees = {split: _parsed(split, text) for split, text in rules.items() if text}
        self._counts: Counter[str] = Counter()
        nodes = (node for tree in self._trees.values() for node in ast.walk(tree))
        self.names = {folded(node.id) for node in nodes if isinstance(node, ast.Name)}

    def split_of(self, values: Mapping[str, Any], place: object) -> str:
        """`values` has a number, a date, a text or None for each of `names`."""
        try:
            met = [split for split, tree in self._trees.items() if _value(tree, values)]
        except (TypeError, ValueError, ZeroDivisionError) as error:
            shown = ", ".join(f"{name} is {value!s:.40}" for name, value in values.items())
            reason = f"It names {error}." if isinstance(error, ValueError) else "Compare like with like."
            raise SettingError("dataset.splits", f"cannot be applied to {place}, in which {shown}. {reason}") from None
        if len(met) > 1:
            raise SettingError("dataset.splits", f"{place} meets the rules for both val and test. Narrow either.")
        self._counts[split := met[0] if met else "train"] += 1
        return split

    def check_all_met(self, place: str, problems: Problems) -> None:
        for split in ("train", *self._trees) if self._counts else ():
            if not self._counts[split]:
                problems.add(NO_MATCH, place, f"nothing goes to the {split} split")


def _parsed(split: str, text: str) -> ast.expr:
    try:
        tree = ast.parse(text.strip() if len(text) <= _LONGEST else "", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    is_condition = isinstance(tree, ast.Compare | ast.BoolOp | ast.UnaryOp)
    if tree is None or not is_condition or not all(isinstance(node, _ALLOWED) for node in ast.walk(tree)):
        raise ValueError(f"splits.{split}: {text!r:.80} cannot be read. {_EXAMPLE}")
    return tree


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name | ast.Constant):
        value = values[folded(node.id)] if isinstance(node, ast.Name) else node.value
        return value.casefold() if isinstance(value, str) else value
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item, values) for item in node.elts]
    if isinstance(node, ast.BoolOp):
        return _joined(node, values)
    if isinstance(node, ast.UnaryOp):
        value = _value(node.operand, values)
        return None if value is None else not value if isinstance(node.op, ast.Not) else -value
    if isinstance(node, ast.BinOp):
        left, right = (_like(0, _value(side, values)) for side in (node.left, node.right))
        if isinstance(left, str):  # % would format it.
            raise TypeError
        return None if None in (left, right) else _OPERATORS[type(node.op)](left, right)
    assert isinstance(node, ast.Compare)
    sides, outcomes = [_value(side, values) for side in (node.left, *node.comparators)], []
    for op, left, right in zip(node.ops, sides, sides[1:], strict=False):
        left = _like(right[0] if isinstance(right, list) and right else right, left)
        right = [_like(left, item) for item in right] if isinstance(right, list) else _like(left, right)
        outcomes.append(None if None in (left, right) else _OPERATORS[type(op)](left, right))
    return None if None in outcomes else all(outcomes)


def _joined(node: ast.BoolOp, values: Mapping[str, Any]) -> bool | None:
    """As in SQL, return None if the outcome depends on a missing value, so that `not` cannot make a match of it."""
    decisive, is_known = isinstance(node.op, ast.Or), True
    for item in node.values:
        if (value := _value(item, values)) is None:
            is_known = False
        elif bool(value) == decisive:
            return decisive
    return not decisive if is_known else None


def _like(other: Any, value: Any) -> Any:
    """Beside a number or a date, a text is one too, if it can be."""
    if not isinstance(value, str) or not isinstance(other, int | float | datetime):
        return value
    if is_missing(value):
        return None
    return read_date(value, None).replace(tzinfo=None) if isinstance(other, datetime) else typed(value)


def typed(cell: Any, decimal: str = ".") -> float | int | str | None:
    """A cell as a rule sees it."""
    if (text := as_label(cell)).isdecimal() and len(text) < _LONGEST:  # A long id is more than a float can hold.
        return int(text)
    found = written(text)
    return found.values[decimal] if found and found.is_spaced and decimal in found.values else text or None
