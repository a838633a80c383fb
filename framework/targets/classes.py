"""Targets that are classes: one a sample, several, or people's answers."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from framework.targets.answers import SoftTargets, choose_answers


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

    role = "label"  # Of the column that holds such targets.
    _fewest_scores = 2

    def __init__(self, classes: Sequence[Any] = ()) -> None:
        self.classes = list(classes)

    def encode(self, cell: Sequence[str]) -> Any:
        return self._numbers[cell[0]]

    def info(self) -> dict[str, Any]:
        return {"classes": self.classes, "num_classes": len(self.classes)}

    def decode(self, scores: Any) -> dict[str, list[Any]]:
        """The chosen class by number and, where the dataset names the classes, by name; and its probability."""
        if not self._fits(scores):
            return {}
        best = scores.argmax(1)
        label = {"label": [self.classes[number] for number in best.tolist()]} if self._names(scores) else {}
        confidence = self._chances(scores).gather(1, best[:, None]).flatten()
        return {"prediction": best.tolist(), **label, "confidence": confidence.tolist()}

    def describe(self, targets: Any) -> dict[str, list[Any]]:
        if not isinstance(targets, Tensor) or targets.numel() != len(targets):
            return {}
        numbers, names = targets.flatten().tolist(), dict(enumerate(self.classes))
        return {"target": numbers} | ({"target_label": list(map(names.get, numbers))} if names else {})

    def probabilities(self, scores: Tensor) -> dict[Any, Tensor]:
        names = self._names(scores) or range(scores.shape[1])
        return dict(zip(names, self._chances(scores).T, strict=True))

    def confusion(self, scores: Any, targets: Any) -> list[tuple[int, int]]:
        if not self._fits(scores) or not isinstance(targets, Tensor) or targets.is_floating_point():
            return []
        if targets.shape != scores.shape[:1]:
            return []
        pairs = zip(targets.long().tolist(), scores.argmax(1).tolist(), strict=True)
        return [pair for pair in pairs if 0 <= pair[0] < scores.shape[1]]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def _fits(self, scores: Any) -> bool:
        return isinstance(scores, Tensor) and scores.dim() == 2 and scores.shape[1] >= self._fewest_scores

    def _describe_several(self, targets: Any) -> dict[str, list[Any]]:
        """Each class whose target is above zero, the highest first."""
        if not isinstance(targets, Tensor) or targets.dim() != 2:
            return {}
        chosen = [row.argsort(descending=True, stable=True)[: int((row > 0).sum())].tolist() for row in targets.float()]
        names = self._names(targets)
        return {"target": chosen} | ({"target_labels": [[names[n] for n in row] for row in chosen]} if names else {})

    def _names(self, scores: Tensor) -> list[Any]:
        return self.classes if len(self.classes) == scores.shape[1] else []

    def _chances(self, scores: Tensor) -> Tensor:
        return scores.float().softmax(-1)


class MultiLabel(OneClass):
    """A target is a 0 or 1 for each class."""

    role = "labels"
    _fewest_scores = 1

    def encode(self, cell: Sequence[str]) -> Tensor:
        numbers = torch.tensor([self._numbers[name] for name in cell]).long()
        return torch.zeros(len(self.classes), dtype=torch.long).index_fill_(0, numbers, 1)

    def info(self) -> dict[str, Any]:
        return super().info() | {"multi_label": True, "num_labels": len(self.classes)}

    def decode(self, scores: Any) -> dict[str, list[Any]]:
        if not self._fits(scores):
            return {}
        chosen = [row.nonzero().flatten().tolist() for row in scores > 0]
        labels = {"labels": [[self.classes[number] for number in row] for row in chosen]} if self._names(scores) else {}
        confidence = [row[own].tolist() for row, own in zip(self._chances(scores), chosen, strict=True)]
        return {"prediction": chosen, **labels, "confidence": confidence}

    def describe(self, targets: Any) -> dict[str, list[Any]]:
        return self._describe_several(targets)

    def _chances(self, scores: Tensor) -> Tensor:
        return scores.float().sigmoid()


class Answers(OneClass):
    """A target is each answer's VQA accuracy."""

    role = "answers"

    def encode(self, cell: Sequence[str]) -> Tensor:
        return self._soft_targets(cell)

    def info(self) -> dict[str, Any]:
        return super().info() | {"soft_targets": True}

    def describe(self, targets: Any) -> dict[str, list[Any]]:
        return self._describe_several(targets)

    @cached_property
    def _soft_targets(self) -> SoftTargets:
        return SoftTargets(self.classes)

    def _chances(self, scores: Tensor) -> Tensor:
        return scores.float().sigmoid()


BY_ROLE = {kind.role: kind for kind in (OneClass, MultiLabel, Answers)}
