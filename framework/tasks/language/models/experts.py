"""The loss that keeps the experts of a mixture equally busy, as in Switch Transformers.

transformers takes it over whatever shares a forward pass, so its value changes with the micro-batch size. Here each
sample gets the value that transformers gives for that sample alone, and counts by its scored tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils import devices


@dataclass(frozen=True)
class Balance:
    weight: float
    chosen: int  # The experts that a token goes to.

    @contextmanager
    def recording(self, network: Any) -> Iterator[list[Tensor]]:
        """Collect each layer's router logits, and keep them from the head, which would compute its own loss."""
        logits: list[Tensor] = []

        def ask(_: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
            return arguments, options | {"output_router_logits": True}

        def take(_: nn.Module, __: Any, output: Any) -> None:
            logits.extend(output.router_logits)
            output.router_logits = None

        decoder = network.get_decoder()
        with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(take):
            yield logits

    def loss(self, logits: Sequence[Tensor], batch: Batch) -> Tensor:
        """A sum over the micro-batch's scored tokens, as `token_loss` is."""
        owners = _owners(batch["text_lengths"], len(logits[0]), logits[0].device)
        with torch.autocast(owners.device.type, enabled=False):
            chances = torch.stack([own.float().softmax(-1) for own in logits])
            is_chosen = torch.zeros_like(chances).scatter_(-1, chances.topk(self.chosen).indices, 1)
            loads, mean_chances = owners @ is_chosen.mean(0), owners @ chances.mean(0)
        by_sample = chances.shape[-1] * (loads * mean_chances).sum(-1)
        total: Tensor = self.weight * (by_sample * (batch["targets"] != UNSCORED).sum(1)).sum()
        return total


def balance_of(config: Any) -> Balance | None:
    """Return the balancing loss that `output_router_logits` asks for. Turn that off, since generation needs none."""
    text = config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return None
    text.output_router_logits = False
    if not (weight := getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", None)):
        return None
    if config.is_encoder_decoder or not hasattr(text, "num_experts_per_tok"):
        raise ValueError(
            f"config.output_router_logits: Lockstep lacks the balancing loss of a {text.model_type}. "
            "Set it to false, to train without one."
        )
    return Balance(weight, text.num_experts_per_tok)


def _owners(lengths: Sequence[int], rows: int, device: torch.device) -> Tensor:
    """A matrix that averages the rows of each sample. They lie end to end, or are padded to the longest."""
    sizes = torch.tensor(lengths)[:, None]
    starts = sizes.cumsum(0) - sizes if rows == sum(lengths) else torch.arange(len(lengths))[:, None] * max(lengths)
    places = torch.arange(rows) - starts
    return devices.send(((places >= 0) & (places < sizes)) / sizes, device)
