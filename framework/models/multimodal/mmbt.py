"""The multimodal bitransformer."""

import inspect

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.models.base import Composed, encode, size_of, words_of
from framework.models.encoders.base import read
from framework.models.encoders.text import TransformersEncoder
from framework.models.heads import HeadMap, Heads, States
from framework.models.pretrained.transformers_zoo import attention_mask


class MMBT(Composed):
    """Lets a text model such as BERT read an image's vectors as a second sentence (Kiela et al., 2019).

    Args:
        image_encoder: The encoder of images.
        text_encoder: The text model, which must be a `TransformersEncoder`.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
    """

    graph_safe = channels_last = True

    def __init__(self, image_encoder: nn.Module, text_encoder: nn.Module, heads: HeadMap) -> None:
        super().__init__()
        words = words_of(text_encoder)
        if not isinstance(text_encoder, TransformersEncoder) or words is None:
            raise ValueError("its text_encoder must be a TransformersEncoder.")
        network = text_encoder.network
        if not {"inputs_embeds", "position_ids"} <= inspect.signature(network.forward).parameters.keys() or any(
            getattr(module, "is_causal", False) for module in network.modules()
        ):
            raise ValueError(f"it needs a text model like BERT, and {network.config.model_type} is none.")
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        self.image_norm = nn.LayerNorm(size_of(image_encoder))
        self.projection = nn.Linear(size_of(image_encoder), words.embedding_dim)
        self._has_segments = getattr(network.config, "type_vocab_size", 0) > 1
        self._first_position = getattr(network.embeddings, "padding_idx", -1) + 1  # Not 0 in RoBERTa.
        self.heads = Heads(heads, text_encoder.size, words)
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        network, image = self.text_encoder.network, encode(self.image_encoder, batch)
        words = network.get_input_embeddings()(read(batch, "input_ids"))
        parts = words, self.projection(self.image_norm(image.tokens)).to(words.dtype)
        # Each part counts its positions from the start, so padding one moves nothing in the other.
        positions = torch.cat([torch.arange(part.shape[1], device=words.device) for part in parts])
        inputs = {
            "inputs_embeds": torch.cat(parts, 1),
            "attention_mask": attention_mask(network, torch.cat([read(batch, "text_mask"), image.mask], 1)),
            "position_ids": (positions + self._first_position).expand(words.shape[0], -1),
        }
        if self._has_segments:
            is_image = torch.arange(positions.shape[0], device=words.device) >= words.shape[1]
            inputs["token_type_ids"] = is_image.long().expand(words.shape[0], -1)
        states = network(**inputs).last_hidden_state
        return self.heads(States(states[:, 0], states[:, : words.shape[1]]), batch)
