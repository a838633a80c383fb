"""The loss of a model that generates text."""

from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry
from framework.tasks.language.processing.token_batches import UNSCORED


class LanguageModelLoss(nn.Module):
    """Cross-entropy in nats a scored token: a model's `token_loss` or, for one of your own, from its `scores`."""

    target_key = "targets"
    graph_safe = True

    def __init__(self) -> None:
        super().__init__()

    def forward(self, output: Output, batch: Batch) -> Tensor | dict[str, Tensor]:
        if "balance_loss" in output:  # A mixture of experts, in training.
            return {"tokens": output["token_loss"], "balance": output["balance_loss"]}
        if "token_loss" in output:
            summed: Tensor = output["token_loss"]
            return summed
        scores, targets = entry(output, "scores", "output"), entry(batch, "targets", "batch")
        return nn.functional.cross_entropy(scores.flatten(0, -2).float(), targets.flatten(), reduction="sum")

    def count(self, batch: Batch) -> Tensor:
        count: Tensor = (entry(batch, "targets", "batch") != UNSCORED).sum()
        return count
