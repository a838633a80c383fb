"""What encoders share."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from framework.contracts import Batch
from framework.errors import ConfigError, abridge


class Encoded(NamedTuple):
    tokens: Tensor  # (samples, parts, size): words, grid cells, patches or regions.
    mask: Tensor  # (samples, parts): False for padding.
    pooled: Tensor  # (samples, size)


class Encoder(nn.Module):
    """Any module with a `size`, whose `forward(batch)` gives (tokens, mask, pooled), can stand in for one."""

    accepts_lora = True
    size: int
    precomputed: str | None = None  # The entry of a training batch that holds its pooled vectors.
    is_frozen = False

    def freeze_if(self, frozen: bool) -> None:
        """A frozen encoder learns nothing, drops nothing out, and keeps its BatchNorm statistics."""
        if frozen:
            self.is_frozen = True
            self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)


def masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def read(batch: Batch, key: str) -> Any:
    if key not in batch:
        raise ConfigError(f"model: it reads '{key}', and the dataset's batches have only {abridge(batch)}.")
    return batch[key]
