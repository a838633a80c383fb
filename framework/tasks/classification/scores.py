"""What a classifier's scores and targets mean."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor


class ClassScores:
    """A sample has one class, or several under `multi_label`. Under `soft_targets`, each answer has a credit."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self.classes = list(classes) if isinstance(classes := info.get("classes"), Iterable) else []
        self.is_multi_label = bool(info.get("multi_label"))
        self._are_independent = self.is_multi_label or bool(info.get("soft_targets"))

    def fits(self, scores: Any) -> bool:
        return isinstance(scores, Tensor) and scores.dim() == 2 and scores.shape[1] >= (1 if self.is_multi_label else 2)

    def decode(self, scores: Any) -> dict[str, list[Any]]:
        """Return the chosen classes by number and, where the dataset names them, by name, with their probabilities."""
        if not self.fits(scores):
            return {}
        names, chances = self._names(scores), self._chances(scores)
        if self.is_multi_label:
            chosen = [row.nonzero().flatten().tolist() for row in scores > 0]
            labels = {"labels": [[names[number] for number in row] for row in chosen]} if names else {}
            confidence = [row[own].tolist() for row, own in zip(chances, chosen, strict=True)]
            return {"prediction": chosen, **labels, "confidence": confidence}
        best = scores.argmax(1)
        label = {"label": [names[number] for number in best.tolist()]} if names else {}
        return {"prediction": best.tolist(), **label, "confidence": chances.gather(1, best[:, None]).flatten().tolist()}

    def describe(self, targets: Any) -> dict[str, list[Any]]:
        if self._are_independent:
            return self._describe_several(targets)
        if not isinstance(targets, Tensor) or targets.numel() != len(targets):
            return {}
        numbers, names = targets.flatten().tolist(), dict(enumerate(self.classes))
        return {"target": numbers} | ({"target_label": list(map(names.get, numbers))} if names else {})

    def probabilities(self, scores: Tensor) -> dict[Any, Tensor]:
        """Return a column for each class, by its name."""
        return dict(zip(self._names(scores) or range(scores.shape[1]), self._chances(scores).T, strict=True))

    def _describe_several(self, targets: Any) -> dict[str, list[Any]]:
        """List each class whose target is above zero, the highest first."""
        if not isinstance(targets, Tensor) or targets.dim() != 2:
            return {}
        chosen = [row.argsort(descending=True, stable=True)[: int((row > 0).sum())].tolist() for row in targets.float()]
        names = self._names(targets)
        return {"target": chosen} | ({"target_labels": [[names[n] for n in row] for row in chosen]} if names else {})

    def _names(self, scores: Tensor) -> list[Any]:
        return self.classes if len(self.classes) == scores.shape[1] else []

    def _chances(self, scores: Tensor) -> Tensor:
        return scores.float().sigmoid() if self._are_independent else scores.float().softmax(-1)
