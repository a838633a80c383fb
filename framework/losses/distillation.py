"""The loss of knowledge distillation (Hinton et al., 2015)."""

from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import SettingError, entry


class DistillationLoss(nn.Module):
    """Computes the KL divergence between the teacher's and the student's softened classes, times the temperature
    squared.

    The loss of a sample with several positions, such as tokens, is their mean.

    Args:
        temperature: The number by which both models' scores are divided.
        class_dim: The axis of the scores that holds the classes.
    """

    graph_safe = True

    def __init__(self, temperature: PositiveFloat = 2.0, class_dim: int = -1) -> None:
        super().__init__()
        self._temperature, self._class_dim = temperature, class_dim

    def forward(self, output: Output, batch: Batch) -> Tensor:
        student, teacher = (entry(output, key, "output").float() for key in ("scores", "teacher_scores"))
        if student.shape != teacher.shape:
            message = f"its scores have the shape {list(teacher.shape)}, and the student's {list(student.shape)}."
            raise SettingError("update_rule.teacher", f"{message} Both need the same classes.")
        student, teacher = ((scores / self._temperature).log_softmax(self._class_dim) for scores in (student, teacher))
        divergence = nn.functional.kl_div(student, teacher, reduction="none", log_target=True).sum(self._class_dim)
        return divergence.reshape(len(divergence), -1).mean(1).sum() * self._temperature**2
