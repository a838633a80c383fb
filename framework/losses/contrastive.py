"""The losses of CLIP and SigLIP, over all samples of an update, whichever rank and micro-batch has them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.distributed.across_ranks import AcrossRanks
from framework.errors import entry
from framework.losses.gradient_cache import GradientCache, Pairs

_LOWEST_TEMPERATURE = 0.01


class PairLoss(nn.Module, AcrossRanks):
    """Samples with the same `group_key`, such as two captions of one image, are right answers for each other."""

    gradient_cache: GradientCache | None = None  # While a batch of several micro-batches a rank is run.

    def __init__(self, temperature: float, learns: bool, keys: tuple[str, str], group_key: str | None) -> None:
        super().__init__()
        self.output_keys, self.group_key, self._temperature = keys, group_key, temperature
        self._lowest = _LOWEST_TEMPERATURE if temperature >= _LOWEST_TEMPERATURE else 0.99 * temperature
        self.log_temperature = nn.Parameter(torch.empty(1), learns)  # Not a scalar, which FSDP refuses.

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_temperature, math.log(self._temperature))

    def _loss_of(self, output: Mapping[str, Any], batch: Mapping[str, Any], *learned: Tensor) -> Tensor:
        embeddings = (entry(output, key, "output") for key in self.output_keys)
        images, texts = (nn.functional.normalize(part.float(), dim=1) for part in embeddings)
        rows = torch.cat([images, texts], 1)
        learned = (self.log_temperature.exp().clamp(min=self._lowest), *learned)
        if self.gradient_cache and self.gradient_cache.is_complete:
            return self.gradient_cache.replay(rows, learned)
        groups = self._groups(batch, rows)
        # Beside each group stands a 1, which tells a sample from padding.
        own = everyone = Pairs(rows, torch.stack([groups, torch.ones_like(groups)], 1))
        if self.group:
            everyone = Pairs(*(self.group.all_gather(part * self.counts) for part in own))
        if self.gradient_cache:
            return self.gradient_cache.collect(own, everyone, learned, self.counts)
        return self.compare(own, everyone, *learned)

    def compare(self, own: Pairs, everyone: Pairs, temperature: Tensor, *more: Tensor) -> Tensor:
        """The summed loss of `own`, which are among `everyone`."""
        raise NotImplementedError

    def _groups(self, batch: Mapping[str, Any], rows: Tensor) -> Tensor:
        if self.group_key and self.group_key in batch:
            return torch.as_tensor(batch[self.group_key], device=rows.device).long()
        first = self.group.rank * self.group.rows_per_rank if self.group else 0
        first += self.gradient_cache.rows_collected if self.gradient_cache else 0
        return torch.arange(first, first + len(rows), device=rows.device)


class Contrastive(PairLoss):
    """Makes each image pick its text out of the whole update, and each text its image (Radford et al., 2021).

    Args:
        temperature: The starting value of the number by which similarities are divided.
        learn_temperature: Whether the temperature is trained.
        image_key: The entry of the model's output that holds the images' embeddings.
        text_key: The entry of the model's output that holds the texts' embeddings.
        group_key: The entry of the batch by which samples share an image. Such samples are no negatives of each other.
    """

    graph_safe = True

    def __init__(
        self,
        temperature: PositiveFloat = 0.07,
        learn_temperature: bool = True,
        image_key: str = "image_embeds",
        text_key: str = "text_embeds",
        group_key: str | None = "image_id",
    ) -> None:
        super().__init__(temperature, learn_temperature, (image_key, text_key), group_key)
        self.reset_parameters()

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        return self._loss_of(output, batch)

    def compare(self, own: Pairs, everyone: Pairs, temperature: Tensor, *more: Tensor) -> Tensor:
        is_right = own.matches(everyone)
        with torch.autocast(own.rows.device.type, enabled=False):
            scores = torch.stack([own.images @ everyone.texts.T, own.texts @ everyone.images.T])
        scores = (scores / temperature).masked_fill(~everyone.is_sample, -torch.inf)
        surprise = -scores.log_softmax(2).masked_fill(~is_right, 0)
        return (surprise.sum(2) / is_right.sum(1).clamp(min=1)).sum() / 2


class SigLIP(PairLoss):
    """Asks of each image and each text of the update whether they belong together (Zhai et al., 2023).

    Args:
        temperature: The starting value of the number by which similarities are divided.
        logit_bias: The starting value of the bias that is added to each similarity.
        learn_temperature: Whether the temperature is trained.
        image_key: The entry of the model's output that holds the images' embeddings.
        text_key: The entry of the model's output that holds the texts' embeddings.
        group_key: The entry of the batch by which samples share an image. Such samples are no negatives of each other.
    """

    graph_safe = True

    def __init__(
        self,
        temperature: PositiveFloat = 0.1,
        logit_bias: float = -10.0,
        learn_temperature: bool = True,
        image_key: str = "image_embeds",
        text_key: str = "text_embeds",
        group_key: str | None = "image_id",
    ) -> None:
        super().__init__(temperature, learn_temperature, (image_key, text_key), group_key)
        self._first_bias, self.logit_bias = logit_bias, nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.logit_bias, self._first_bias)

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        return self._loss_of(output, batch, self.logit_bias)

    def compare(self, own: Pairs, everyone: Pairs, temperature: Tensor, *more: Tensor) -> Tensor:
        with torch.autocast(own.rows.device.type, enabled=False):
            scores = own.images @ everyone.texts.T / temperature + more[0]
        surprise = nn.functional.softplus(torch.where(own.matches(everyone), -scores, scores))
        return surprise.masked_fill(~everyone.is_sample, 0).sum()
