"""What the multimodal models share."""

from typing import Any

from torch import Tensor, nn

from framework.contracts import Batch, declares
from framework.errors import ConfigError
from framework.models.encoders.base import Encoded
from framework.models.heads import Heads

ENCODERS = ("table_encoder", "text_encoder", "image_encoder", "audio_encoder", "video_encoder")


class Composed(nn.Module):
    """A model of encoders and heads, any of which may be a user's own."""

    accepts_lora = True
    heads: Heads

    def _declare(self) -> None:
        """The model is `graph_safe` and `channels_last` only if its class and each of its parts say so."""
        parts = [self, *(getattr(self, name, None) for name in ENCODERS), *self.heads.values()]
        for name in ("graph_safe", "channels_last"):
            setattr(self, name, all(declares(part, name) for part in parts if part is not None))


def encode(encoder: nn.Module, batch: Batch) -> Encoded:
    """A user's encoder may give a plain tuple."""
    return Encoded(*encoder(batch))


def encode_pooled(encoder: nn.Module, batch: Batch) -> Tensor:
    if (key := getattr(encoder, "precomputed", None)) is None or key not in batch:
        return encode(encoder, batch).pooled
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        raise ConfigError("training.precompute_frozen: an encoder has been unfrozen since its vectors were computed.")
    pooled: Tensor = batch[key]
    return pooled


def size_of(encoder: Any) -> int:
    if not isinstance(getattr(encoder, "size", None), int):
        raise ValueError(
            f"{type(encoder).__name__} needs an attribute `size`: the length of the vectors that it gives."
        )
    return int(encoder.size)


def words_of(encoder: nn.Module) -> nn.Embedding | None:
    """A text encoder's word embedding."""
    network: Any = getattr(encoder, "network", None)
    words = (
        network.get_input_embeddings() if hasattr(network, "get_input_embeddings") else getattr(encoder, "words", None)
    )
    return words if isinstance(words, nn.Embedding) else None
