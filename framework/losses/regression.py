"""The loss for targets that are real numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.errors import SettingError, entry


class Regression(nn.Module):
    """Computes the error of predicted numbers. A sample's loss is the mean over its targets.

    Args:
        kind: The squared error, the absolute error, or Huber's loss.
        delta: The error at which Huber's loss turns from squared to absolute.
        scale: Whether errors and `delta` count in standard deviations of the training targets.
        target_std: The standard deviation of each target. Lockstep fills it in.
    """

    graph_safe = True
    deviation: Tensor

    def __init__(
        self,
        kind: Literal["mse", "l1", "huber"] = "mse",
        delta: PositiveFloat = 1.0,
        scale: bool = True,
        target_std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self._kind, self._delta, self.target_key = kind, delta, "targets"
        self.register_buffer("deviation", torch.tensor(target_std if scale and target_std else [1.0]), persistent=False)

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        scores, targets = entry(output, "scores", "output"), entry(batch, "targets", "batch")
        if [size for size in scores.shape if size > 1] != [size for size in targets.shape if size > 1]:
            shapes = f"gave scores of {list(scores.shape)}, and the targets are {list(targets.shape)}."
            raise SettingError("model", f"{shapes} Give one score for each target.")
        errors = (scores.reshape(targets.shape).float() - targets.float()) / self.deviation
        if self._kind == "huber":
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), "none", self._delta)
        else:
            losses = errors.square() if self._kind == "mse" else errors.abs()
        total: Tensor = losses.sum() / targets[0].numel()
        return total
