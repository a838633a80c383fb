"""The loss of CLIP, over the samples of all ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.distributed.across_ranks import AcrossRanks
from framework.errors import entry

_LOWEST_TEMPERATURE = 0.01


class Contrastive(nn.Module, AcrossRanks):
    """Each image must pick its text out of the whole batch, and each text its image.

    Samples with the same `group_key`, such as two captions of one image, are right answers for each other.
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
        super().__init__()
        self._keys, self._group_key, self._temperature = (image_key, text_key), group_key, temperature
        self._lowest = _LOWEST_TEMPERATURE if temperature >= _LOWEST_TEMPERATURE else 0.99 * temperature
        self.log_temperature = nn.Parameter(torch.empty(1), learn_temperature)  # Not a scalar, which FSDP refuses.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_temperature, math.log(self._temperature))

    def forward(self, output: Mapping[str, Any], batch: Mapping[str, Any]) -> Tensor:
        images, texts = (nn.functional.normalize(entry(output, key, "output").float(), dim=1) for key in self._keys)
        own, groups = torch.cat([images, texts], 1), self._groups(batch, images)
        # Beside each group stands a 1, which tells a sample from padding.
        everyone, marks = own, torch.stack([groups, torch.ones_like(groups)], 1)
        if self.group:
            everyone, marks = (self.group.all_gather(rows * self.counts) for rows in (everyone, marks))
        is_sample = marks[:, 1].bool()
        is_right = (groups[:, None] == marks[:, 0]) & is_sample
        all_images, all_texts = everyone.chunk(2, 1)
        with torch.autocast(images.device.type, enabled=False):
            scores = torch.stack([images @ all_texts.T, texts @ all_images.T])
        scores = scores / self.log_temperature.exp().clamp(min=self._lowest)
        surprise = -scores.masked_fill(~is_sample, -torch.inf).log_softmax(2).masked_fill(~is_right, 0)
        return (surprise.sum(2) / is_right.sum(1).clamp(min=1)).sum() / 2

    def _groups(self, batch: Mapping[str, Any], rows: Tensor) -> Tensor:
        if self._group_key and self._group_key in batch:
            return torch.as_tensor(batch[self._group_key], device=rows.device).long()
        first = self.group.rank * self.group.rows_per_rank if self.group else 0
        return torch.arange(first, first + len(rows), device=rows.device)
