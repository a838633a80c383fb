"""Attention over an image's regions or cells, led by the question."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Fraction
from framework.models.base import Composed, encode, size_of
from framework.models.encoders.base import Encoded
from framework.models.heads import HeadMap, Heads, States


class TopDown(Composed):
    """Attends to an image's regions, led by the question: BUTD (Anderson et al., 2018) or Pythia (Jiang et al., 2018).

    Args:
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        size: The size of the hidden layers.
        attention: How the question meets each region. BUTD concatenates them, and Pythia multiplies them.
        text_glimpses: If set, the model attends to the question's own words this many times, as Pythia does.
        dropout: The share of units that dropout drops.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_encoder: nn.Module,
        text_encoder: nn.Module,
        heads: HeadMap,
        size: PositiveInt = 1024,
        attention: Literal["concat", "product"] = "concat",
        text_glimpses: PositiveInt | None = None,
        dropout: Fraction = 0.2,
    ) -> None:
        super().__init__()
        self.image_encoder, self.text_encoder, self._multiplies = image_encoder, text_encoder, attention == "product"
        image_size, text_size = size_of(image_encoder), size_of(text_encoder)
        self.word_attention = None
        if text_glimpses:
            self.word_attention = nn.Sequential(nn.Linear(text_size, size), nn.ReLU(), nn.Linear(size, text_glimpses))
            text_size *= text_glimpses
        self.image_norm, self.text_norm = nn.LayerNorm(image_size), nn.LayerNorm(text_size)
        self.keys, self.query = nn.Linear(image_size, size), nn.Linear(text_size, size)
        self.region_attention = nn.Sequential(nn.Dropout(dropout), nn.Linear(size, 1))
        self.image_layer, self.text_layer = nn.Linear(image_size, size), nn.Linear(text_size, size)
        self.heads = Heads(heads, size)
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        image, text = encode(self.image_encoder, batch), encode(self.text_encoder, batch)
        image = image._replace(tokens=self.image_norm(image.tokens))
        question = self.text_norm(
            _attend(self.word_attention(text.tokens), text) if self.word_attention else text.pooled
        )
        keys, query = self.keys(image.tokens), self.query(question)[:, None]
        # A layer over a concatenation is the sum of a layer over each part.
        joint = keys.relu() * query.relu() if self._multiplies else (keys + query).relu()
        seen = _attend(self.region_attention(joint), image)
        return self.heads(States(self.image_layer(seen).relu() * self.text_layer(question).relu()), batch)


def _attend(scores: Tensor, encoded: Encoded) -> Tensor:
    """`scores` is (samples, parts, glimpses). The glimpses' weighted sums stand side by side."""
    weights = scores.masked_fill(~encoded.mask[..., None], -torch.inf).softmax(1)
    return (weights.transpose(1, 2).to(encoded.tokens.dtype) @ encoded.tokens).flatten(1)
