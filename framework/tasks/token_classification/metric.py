"""Precision, recall and F1 of whole entities."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

Entities = Iterable[Mapping[str, Any]]


def spans_of(entities: Entities) -> set[tuple[int, int, str]]:
    return {(own["start"], own["end"], own["label"]) for own in entities}


class EntityScore:
    """Scores entities as conlleval and seqeval do, from 0 to 1. One is right if its start, end and label all are.

    Args:
        measure: Whether it gives the F1, the precision or the recall.
        per_class: Whether it gives a value for each label, in place of one over all entities.
    """

    output_key, target_key = "entities", "true_entities"
    higher_is_better = True

    def __init__(self, measure: Literal["f1", "precision", "recall"] = "f1", per_class: bool = False) -> None:
        self._measure, self._per_class = measure, per_class
        self.reset()

    def reset(self) -> None:
        self._right, self._predicted, self._true = Counter[str](), Counter[str](), Counter[str]()  # By label.

    def update(self, output: Sequence[Entities], targets: Sequence[Entities]) -> None:
        for predicted, true in zip(map(spans_of, output), map(spans_of, targets), strict=True):
            self.merge([label for _, _, label in spans] for spans in (predicted & true, predicted, true))

    def state(self) -> Any:
        return self._right, self._predicted, self._true

    def merge(self, state: Any) -> None:
        for ours, theirs in zip(self.state(), state, strict=True):
            ours.update(theirs)

    def compute(self) -> float | dict[str, float]:
        if not self._per_class:
            return self._score(*(counts.total() for counts in self.state()))
        labels = sorted(self._predicted | self._true)
        return {label: self._score(*(counts[label] for counts in self.state())) for label in labels}

    def _score(self, right: int, predicted: int, true: int) -> float:
        total = {"f1": (predicted + true) / 2, "precision": predicted, "recall": true}[self._measure]
        return right / total if total else 0.0
