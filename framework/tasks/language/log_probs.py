"""The log-probabilities of given texts, for objectives other than the next token's cross-entropy."""

from dataclasses import dataclass

from torch import Tensor, nn

from framework.contracts import Batch
from framework.errors import entry
from framework.step.forward import call_model
from framework.tasks.language.processing.token_batches import UNSCORED


@dataclass(frozen=True)
class LogProbs:
    """What `log_probs` returns.

    Args:
        tokens: The log-probability of each entry of `batch["targets"]`, in fp32. It is 0 where that is not scored.
        mask: Whether each of those entries is scored.
        sequences: The sum of `tokens` for each sequence.
    """

    tokens: Tensor
    mask: Tensor
    sequences: Tensor


def log_probs(model: nn.Module, batch: Batch, temperature: float = 1.0) -> LogProbs:
    """Return the log-probabilities that a language model gives the scored tokens, with their gradients.

    The logits are computed a chunk at a time, and are not kept. Call it in an update rule's `forward` or `evaluate`.

    Args:
        model: A shipped language model, or a module that passes the batch on to one and returns its output.
        batch: A batch of a language dataset, or what `ChatProcessor.collate` makes of items with `targets`.
        temperature: The number by which the logits are divided.
    """
    tokens = entry(call_model(model, {**batch, "log_prob_temperature": temperature}), "log_probs", "output")
    return LogProbs(tokens, batch["targets"] != UNSCORED, tokens.sum(1))
