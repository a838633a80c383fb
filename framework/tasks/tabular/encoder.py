"""The encoder of a row's numbers and categories."""

import math
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Fraction, Needs
from framework.models.encoders.base import Encoded, Encoder, read
from framework.models.encoders.image import from_tokens

_FREQUENCIES = 16


class TableEncoder(Encoder):
    """Encodes a row with residual blocks, on embeddings of its categories and numbers (Gorishniy et al., 2022).

    A missing number has a vector of its own. A category that training never saw is a vector of zeros.

    Args:
        table_columns: The columns of the table, with their scales and categories. The dataset fills it in.
        size: The size of the hidden layers.
        blocks: The number of residual blocks.
        embedding_size: The size of each column's embedding.
        frequency_scale: The scale of the starting frequencies of the numbers' periodic embeddings.
        dropout: The share of units that dropout drops.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        table_columns: list[dict[str, Any]] | None = None,
        size: PositiveInt = 256,
        blocks: PositiveInt = 2,
        embedding_size: PositiveInt = 16,
        frequency_scale: PositiveFloat = 1.0,
        dropout: Fraction = 0.0,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        numbers = sum(len(column.get("centres", ())) for column in table_columns or ())
        counts = [len(column["values"]) for column in table_columns or () if column["kind"] == "category"]
        if not numbers and not counts:
            raise ValueError(
                "it needs dataset=table with numbers, dates or categories, which all tasks of a mixture have alike. "
                "For a table without those, set model.table_encoder=null."
            )
        self.numbers = _Numbers(numbers, embedding_size, frequency_scale) if numbers else None
        self.categories = _Categories(counts, embedding_size) if counts else None
        self.size, self.projection = size, nn.Linear((numbers + len(counts)) * embedding_size, size)
        self.blocks = nn.ModuleList(_Block(size, dropout) for _ in range(blocks))
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"row": {}}

    def forward(self, batch: Batch) -> Encoded:
        parts = [self.numbers(read(batch, "numbers"), read(batch, "number_mask"))] if self.numbers else []
        parts += [self.categories(read(batch, "categories"))] if self.categories else []
        pooled = self.projection(torch.cat(parts, 1).flatten(1))
        for block in self.blocks:
            pooled = block(pooled)
        return from_tokens(pooled[:, None], pooled)


class _Numbers(nn.Module):
    def __init__(self, count: int, size: int, scale: float) -> None:
        super().__init__()
        self._scale = scale
        self.frequencies = nn.Parameter(torch.empty(count, _FREQUENCIES))
        self.weight = nn.Parameter(torch.empty(count, 2 * _FREQUENCIES + 1, size))
        self.missing = nn.Parameter(torch.empty(count, size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.frequencies, std=self._scale)
        nn.init.normal_(self.weight, std=0.5 / math.sqrt(_FREQUENCIES))
        nn.init.zeros_(self.missing)

    def forward(self, numbers: Tensor, mask: Tensor) -> Tensor:
        angles = 2 * math.pi * self.frequencies * numbers[..., None]
        waves = torch.cat([angles.sin(), angles.cos(), _FREQUENCIES**0.5 * numbers[..., None]], 2)
        return torch.einsum("bnw,nws->bns", waves, self.weight) + self.missing * ~mask[..., None]


class _Categories(nn.Module):
    """One table for all columns. Its first row stays zero."""

    offsets: Tensor

    def __init__(self, counts: list[int], size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1 + sum(counts), size))
        self.register_buffer("offsets", torch.tensor([0, *counts[:-1]]).cumsum(0), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)
        nn.init.zeros_(self.weight[:1])

    def forward(self, categories: Tensor) -> Tensor:
        return nn.functional.embedding((categories + self.offsets) * (categories > 0), self.weight, padding_idx=0)


class _Block(nn.Module):
    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * size, size)
        )

    def forward(self, values: Tensor) -> Any:
        return values + self.layers(values)
