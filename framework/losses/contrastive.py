"""The losses of CLIP and SigLIP, over all samples of an update, whichever rank and micro-batch has them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.errors import entry
from framework.losses.gradient_cache import Pairs, WholeUpdateLoss

_LOWEST_TEMPERATURE = 0.01


class PairLoss(WholeUpdateLoss):
    """Samples with the same `group_key`, such as two captions of one image, are right answers for each other."""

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
        groups = self._groups(batch, rows)
        own = Pairs(rows, torch.stack([groups, torch.ones_like(groups)], 1))
        return self.over_update(own, self.log_temperature.exp().clamp(min=self._lowest), *learned)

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

    def compare(self, own: Pairs, everyone: Pairs, *learned: Tensor) -> Tensor:
        (temperature,), is_right = learned, own.matches(everyone)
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

    def compare(self, own: Pairs, everyone: Pairs, *learned: Tensor) -> Tensor:
        temperature, bias = learned
        with torch.autocast(own.rows.device.type, enabled=False):
            scores = own.images @ everyone.texts.T / temperature + bias
        surprise = nn.functional.softplus(torch.where(own.matches(everyone), -scores, scores))
        return surprise.masked_fill(~everyone.is_sample, 0).sum()
