"""How often the best class is right."""

from torch import Tensor

from framework.errors import SettingError
from framework.targets.class_axis import ClassAxis


class Accuracy:
    """Gives the share of targets whose class has the highest score.

    Args:
        ignore_index: The target that is not scored, such as that of padding.
        class_dim: The axis of the scores that holds the classes. By default, the shapes of the scores and targets tell.
        multi_label: Whether a sample may have several labels, which is refused here. The dataset fills it in.
    """

    higher_is_better = True

    def __init__(self, ignore_index: int = -100, class_dim: int | None = None, multi_label: bool = False) -> None:
        if multi_label:
            raise ValueError(
                "the dataset has several labels a sample. Add objective=multi_label, or another metric. If its column "
                "`labels` holds one class a row, set dataset.columns.label=labels."
            )
        self._ignore_index, self._axis = ignore_index, ClassAxis(class_dim)
        self.reset()

    def reset(self) -> None:
        self._correct = self._total = 0

    def update(self, scores: Tensor, targets: Tensor) -> None:
        if not scores.is_floating_point() and scores.shape == targets.shape:  # The classes themselves.
            self._count(scores, targets)
            return
        try:
            axis = self._axis.find(scores.shape, targets.shape)
        except ValueError as error:
            raise SettingError("metrics", f"Accuracy's {error}") from None
        if scores.dim() < 2 or scores.shape[axis] < 2:
            raise _misfit(
                scores, targets, "For one score a sample, use {_target_: torchmetrics.Accuracy, task: binary}. "
            )
        if targets.shape == scores.shape:
            targets = targets.argmax(axis)
        predicted = scores.argmax(axis)
        if predicted.numel() != targets.numel():
            raise _misfit(scores, targets)
        self._count(predicted, targets.reshape(predicted.shape).long())

    def _count(self, predicted: Tensor, targets: Tensor) -> None:
        self._correct += int((predicted == targets).sum())
        self._total += int((targets != self._ignore_index).sum())

    def state(self) -> tuple[int, int]:
        return self._correct, self._total

    def merge(self, state: tuple[int, int]) -> None:
        self._correct, self._total = self._correct + state[0], self._total + state[1]

    def compute(self) -> float:
        return self._correct / self._total if self._total else float("nan")


def _misfit(scores: Tensor, targets: Tensor, remedy: str = "") -> ValueError:
    return ValueError(
        f"accuracy needs a score for each class and a class for each target, not shapes {list(scores.shape)} and "
        f"{list(targets.shape)}. {remedy}If this is no classification, set metrics.accuracy=null."
    )


class VQAAccuracy:
    """Gives the official accuracy of the VQA challenge, which is the soft target of the predicted answer."""

    higher_is_better = True

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._credit, self._total = 0.0, 0

    def update(self, scores: Tensor, targets: Tensor) -> None:
        if targets.shape != scores.shape:
            raise ValueError("VQA accuracy needs soft targets, as a column of `answers` gives. Use Accuracy.")
        self._credit += float(targets.gather(1, scores.argmax(1, keepdim=True)).double().sum())
        self._total += len(targets)

    def state(self) -> tuple[float, int]:
        return self._credit, self._total

    def merge(self, state: tuple[float, int]) -> None:
        self._credit, self._total = self._credit + state[0], self._total + state[1]

    def compute(self) -> float:
        return self._credit / self._total if self._total else float("nan")
