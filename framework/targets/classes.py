"""From a row's labels to what a loss reads."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from framework.targets.answers import SoftTargets, choose_answers


def choose_classes(role: str, counts: Mapping[str, int], max_answers: int) -> list[str]:
    """Sorted, so the order of the rows does not number them. Whole numbers go by value: 0 and 1 keep theirs."""
    if role == "answers":
        return choose_answers(counts, max_answers)
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in counts)
    return sorted(counts, key=lambda name: (int(name) if are_numbers else 0, name))


class Targets:
    """A class's number for `label`, zeros and ones for `labels`, and each answer's VQA accuracy for `answers`."""

    def __init__(self, role: str, classes: Sequence[str]) -> None:
        self.role, self.classes = role, list(classes)
        self.numbers = {name: number for number, name in enumerate(classes)}
        self._soft = SoftTargets(classes) if role == "answers" else None

    def __call__(self, labels: Sequence[str]) -> Any:
        if self._soft:
            return self._soft(labels)
        numbers = [self.numbers[name] for name in labels]
        if self.role == "label":
            return numbers[0]
        return torch.zeros(len(self.classes), dtype=torch.long).index_fill_(0, torch.tensor(numbers).long(), 1)

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = {"classes": self.classes, "num_classes": len(self.classes)}
        if self.role == "labels":
            return info | {"multi_label": True, "num_labels": len(self.classes)}
        return info | {"soft_targets": True} if self._soft else info
