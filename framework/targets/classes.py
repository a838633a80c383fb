"""Targets that are classes: one a sample, several, or people's answers."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from framework.targets.answers import SoftTargets, choose_answers

_IGNORED = -100


def choose_classes(role: str, counts: Mapping[str, int], max_answers: int) -> list[str]:
    """Sorted, so the order of the rows does not number them. Whole numbers go by value: 0 and 1 keep theirs."""
    if role == "answers":
        return choose_answers(counts, max_answers)
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in counts)
    return sorted(counts, key=lambda name: (int(name) if are_numbers else 0, name))


def in_order_of(model_needs: Mapping[str, Mapping[str, Any]], classes: list[str], trains: bool) -> list[str]:
    """A pretrained classifier of these same classes keeps its numbers.

    One that is only scored also keeps the classes that the data lacks, which may call each by its number.
    """
    theirs = list(map(str, model_needs.get("classes", {}).get("order", ())))
    if trains and len(theirs) != len(classes):
        return classes
    for known in [theirs] if trains else [theirs, list(map(str, range(len(theirs))))]:
        if (rows := rows_among(known, classes)) is not None:
            ours = dict(zip(rows, classes, strict=True))
            return [ours.get(row, name) for row, name in enumerate(known)]
    return classes


def rows_among(theirs: Sequence[Any], ours: Sequence[Any]) -> list[int] | None:
    """The number that each of our classes has among theirs, whatever its case. None unless all are there."""

    def folded(name: Any) -> str:
        return re.sub(r"[\s_-]+", " ", str(name).casefold())

    if list(map(folded, theirs)) == list(map(folded, ours)):  # ImageNet has two classes called "crane".
        return list(range(len(ours)))
    numbers = {folded(name): number for number, name in enumerate(theirs)}
    rows = [numbers[folded(name)] for name in ours if folded(name) in numbers]
    return rows if len(set(rows)) == len(ours) else None


class OneClass:
    """A target is a class's number."""

    role = "label"  # The column with this role holds such targets.

    def __init__(self, classes: Sequence[Any] = ()) -> None:
        self.classes = list(classes)

    def encode(self, cell: Sequence[str]) -> Any:
        """A pair of texts may have a label that stands for no class. It is then predicted, and not scored."""
        return self._numbers.get(cell[0], _IGNORED) if cell else _IGNORED

    def info(self) -> dict[str, Any]:
        return {"classes": self.classes, "num_classes": len(self.classes)}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}


class MultiLabel(OneClass):
    """A target is a 0 or 1 for each class."""

    role = "labels"

    def encode(self, cell: Sequence[str]) -> Tensor:
        numbers = torch.tensor([self._numbers[name] for name in cell]).long()
        return torch.zeros(len(self.classes), dtype=torch.long).index_fill_(0, numbers, 1)

    def info(self) -> dict[str, Any]:
        return super().info() | {"multi_label": True, "num_labels": len(self.classes)}


class Answers(OneClass):
    """A target is each answer's VQA accuracy."""

    role = "answers"

    def encode(self, cell: Sequence[str]) -> Tensor:
        return self._soft_targets(cell)

    def info(self) -> dict[str, Any]:
        return super().info() | {"soft_targets": True}

    @cached_property
    def _soft_targets(self) -> SoftTargets:
        return SoftTargets(self.classes)


BY_ROLE = {kind.role: kind for kind in (OneClass, MultiLabel, Answers)}
