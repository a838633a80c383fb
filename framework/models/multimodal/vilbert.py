"""Two streams that attend to each other."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Fraction
from framework.models.base import Composed, encode, size_of, words_of
from framework.models.heads import HeadMap, Heads, States


class ViLBERT(Composed):
    """Has a stream for the image and one for the text, which attend to each other, after Lu et al., 2019.

    These layers follow the whole text encoder, where the paper sets them between BERT's, so its weights do not load.

    Args:
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        size: The size of each stream's vectors.
        layers: The number of layers in each stream.
        attention_heads: The number of attention heads in a layer.
        dropout: The share of units that dropout drops.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_encoder: nn.Module,
        text_encoder: nn.Module,
        heads: HeadMap,
        size: PositiveInt = 768,
        layers: PositiveInt = 6,
        attention_heads: PositiveInt = 8,
        dropout: Fraction = 0.1,
    ) -> None:
        super().__init__()
        if size % attention_heads:
            raise ValueError(f"size ({size}) must be a multiple of attention_heads ({attention_heads}).")
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        self.image_stream = _Stream(size_of(image_encoder), size, layers, attention_heads, dropout)
        self.text_stream = _Stream(size_of(text_encoder), size, layers, attention_heads, dropout)
        self.heads = Heads(heads, size, words_of(text_encoder))
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        encoded = encode(self.image_encoder, batch), encode(self.text_encoder, batch)
        streams = self.image_stream, self.text_stream
        # Each stream begins with a token for its whole input.
        image, text = (
            stream.entry(torch.cat([item.pooled[:, None], item.tokens], 1))
            for stream, item in zip(streams, encoded, strict=True)
        )
        no_image, no_text = (nn.functional.pad(~item.mask, (1, 0)) for item in encoded)
        for image_layer, text_layer in zip(self.image_stream.layers, self.text_stream.layers, strict=True):
            image, text = (
                image_layer(image, text, tgt_key_padding_mask=no_image, memory_key_padding_mask=no_text),
                text_layer(text, image, tgt_key_padding_mask=no_text, memory_key_padding_mask=no_image),
            )
        pooled = self.image_stream.pooler(image[:, 0]) * self.text_stream.pooler(text[:, 0])
        return self.heads(States(pooled, text[:, 1:]), batch)


class _Stream(nn.Module):
    def __init__(self, inputs: int, size: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.Linear(inputs, size), nn.LayerNorm(size))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(size, heads, 4 * size, dropout, "gelu", batch_first=True) for _ in range(layers)
        )
        self.pooler = nn.Sequential(nn.Linear(size, size), nn.ReLU())
