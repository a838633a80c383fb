"""From the vectors of a text's tokens to its embedding, as the modules of sentence-transformers compute it."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Layer(BaseModel):
    """A module after the pooling. `path` is the checkpoint's folder with its weights."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["Dense", "Normalize"]
    out_features: PositiveInt | None = None
    bias: bool = True
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"] = "Identity"
    path: str | None = None


class _Dense(nn.Module):
    def __init__(self, size: int, layer: Layer) -> None:
        super().__init__()
        self.linear = nn.Linear(size, layer.out_features or size, layer.bias)
        self.activation = getattr(nn, layer.activation)()

    def forward(self, vectors: Tensor) -> Tensor:
        activated: Tensor = self.activation(self.linear(vectors))
        return activated


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors.float(), dim=1)


class Head(nn.Module):
    def __init__(self, size: int, pooling: Sequence[Pooling], include_prompt: bool, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.token_size, self.pooling, self.include_prompt, self.specs = size, list(pooling), include_prompt, layers
        self.layers, size = nn.Sequential(), size * len(pooling)
        for layer in layers:
            self.layers.append(_Dense(size, layer) if layer.type == "Dense" else _Normalize())
            size = layer.out_features or size

    def forward(self, tokens: Tensor, mask: Tensor, prompt_lengths: Tensor) -> Tensor:
        """Texts are padded on the right."""
        positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
        if not self.include_prompt:
            mask = mask & (positions > prompt_lengths[:, None])
        pooled = [_pooled(mode, tokens.float(), mask, positions) for mode in self.pooling]
        embedding: Tensor = self.layers(torch.cat(pooled, 1))
        return embedding.float()


def _pooled(mode: Pooling, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
    if mode == "cls":
        mask = mask & ~nn.functional.pad(mask[:, :-1], (1, 0))
    if mode == "lasttoken":
        mask = mask & ~nn.functional.pad(mask[:, 1:], (0, 1))
    weights = (mask * positions if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (tokens * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
