"""The loss of an answer's first and last token."""

import torch
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry


class AnswerLoss(nn.Module):
    """Gives the cross-entropy of an answer's first and of its last token, averaged over the two and over all windows.

    The model chooses among the passage's tokens and the window's first, which stands for no answer. Padding and the
    question take no part. Where several tokens are right, their probabilities are added.
    """

    graph_safe = True
    target_key = "answer_starts"

    def __init__(self) -> None:
        super().__init__()

    def forward(self, output: Output, batch: Batch) -> Tensor:
        logits = torch.stack([entry(output, f"{edge}_logits", "output") for edge in ("start", "end")]).float()
        are_right = torch.stack([entry(batch, f"answer_{edge}s", "batch") for edge in ("start", "end")])
        whole = logits.masked_fill(~batch["is_choice"], -torch.inf).logsumexp(-1)
        return (whole - logits.masked_fill(~are_right, -torch.inf).logsumexp(-1)).sum() / 2

    def count(self, batch: Batch) -> int:
        return len(batch["is_choice"])
