"""GRPO's loss."""

from collections.abc import Sequence
from statistics import mean, stdev
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.errors import SettingError
from framework.models.reference import Reference

_LEAST_DEVIATION = 1e-4  # TRL adds as much.
_MOST_LOG_RATIO = 20.0  # Above this, one token would make the KL estimate's gradient overflow.


class GRPOLoss(nn.Module):
    """Raises the probability of the completions that beat their group, and lowers that of the others.

    It is divided by all completion tokens of the update, as TRL's default `dapo` loss is.

    Args:
        beta: The weight of the KL divergence from the reference model. With 0, no reference is run.
        num_iterations: The number of optimizer steps that an update makes on its completions.
        epsilon: From the second step on, a token gets no more gradient once its probability has moved by this share in
            the direction of its advantage. `null` turns that clipping off.
        epsilon_high: The share by which a probability may rise. By default it is `epsilon`.
        scale_rewards: Whether advantages are divided by the standard deviation of their group's rewards.
        mask_truncated_completions: Whether completions that were cut off are left out of the loss. Their rewards still
            count in their group's mean.
    """

    def __init__(
        self,
        beta: NonNegativeFloat = 0.0,
        num_iterations: PositiveInt = 1,
        epsilon: Annotated[float, Field(gt=0, le=1)] | None = 0.2,
        epsilon_high: PositiveFloat | None = None,
        scale_rewards: bool = True,
        mask_truncated_completions: bool = False,
    ) -> None:
        super().__init__()
        self.beta, self.num_iterations = beta, num_iterations
        self.mask_truncated_completions, self._scale_rewards = mask_truncated_completions, scale_rewards
        self._bounds = 1 - (epsilon or 1), 1 + (epsilon_high or epsilon or torch.inf)
        self.reference = Reference() if beta else None

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """`statistics` computes exactly, so equal rewards give exactly 0, which a sum of floats would not."""
        centre, scale = mean(rewards), stdev(rewards) + _LEAST_DEVIATION if self._scale_rewards else 1
        return [(reward - centre) / scale for reward in rewards]

    def forward(self, output: dict[str, Any], batch: Batch) -> Tensor:
        """The KL estimate and the share of clipped tokens are added to `output["log"]`."""
        log_probs, mask, advantages = output["log_probs"], batch["loss_mask"], batch["advantages"][:, None]
        ratios = (log_probs - batch.get("old_log_probs", log_probs.detach())).exp()
        whole, clipped = ratios * advantages, ratios.clamp(*self._bounds) * advantages
        losses, logged = -torch.minimum(whole, clipped), output.setdefault("log", {})
        if self.num_iterations > 1:
            logged["clipped_share"] = (((clipped < whole) & mask).sum(), batch["num_tokens"])
        if self.beta:
            gaps = (batch["reference_log_probs"] - log_probs).clamp(max=_MOST_LOG_RATIO)
            # The ratio makes this the gradient of the divergence itself, and not only of its estimate.
            divergences = (gaps.expm1() - gaps) * ratios
            losses = losses + self.beta * divergences
            logged["kl"] = ((divergences * mask).sum(), batch["num_tokens"])
        return (losses * mask).sum()

    def count(self, batch: Batch) -> int:
        if "num_tokens" not in batch:
            raise SettingError("update_rule", "GRPOLoss needs the rule framework.rules.GRPO. Use task=grpo.")
        return int(batch["num_tokens"])
