"""VisualBERT and ViLT, built on the classes of transformers, so that their published weights load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.base import Composed, encode, size_of
from framework.models.encoders.base import read
from framework.models.heads import HeadMap, Heads, States
from framework.models.multimodal.image_pairs import BothImages
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.sources import Source, note_source, source_of

_LIKE_BERT = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "max_position_embeddings", "type_vocab_size"),
    *("layer_norm_eps", "pad_token_id"),
)


class VisualBERT(Composed):
    """Runs one transformer over words and an image's regions (Li et al., 2019).

    Args:
        image_encoder: The encoder of images.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        name: A BERT to start from, or a VisualBERT, on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        pad_id: The id of the padding token. The dataset fills it in.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_encoder: nn.Module,
        heads: HeadMap,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
    ) -> None:
        super().__init__()
        self.image_encoder = image_encoder
        defaults = {"model_type": "visual_bert", "vocab_size": vocab_size, "pad_token_id": pad_id}
        given = transformers_zoo.make_config(name, config, defaults)
        if given.model_type not in ("bert", "visual_bert"):
            raise ValueError(f"it starts from a BERT or a VisualBERT, and not from a {given.model_type}.")
        if given.model_type == "bert":
            self.network = _from_bert(
                transformers_zoo.build("BertModel", name, given, pretrained), size_of(image_encoder)
            )
        else:
            given.visual_embedding_dim = size_of(image_encoder)
            self.network = transformers_zoo.build("VisualBertModel", name, given, pretrained)
        transformers_zoo.check_vocabulary(self.network, vocab_size)
        self.heads = Heads(heads, given.hidden_size, self.network.get_input_embeddings())
        self._declare()

    @staticmethod
    def data_needs(name: str | None = None, config: dict[str, Any] | None = None) -> Needs:
        needs = transformers_zoo.text_needs(name, config, {"model_type": "visual_bert"})
        if name and transformers_zoo.make_config(name, config, {}).model_type == "visual_bert":
            needs["text"]["tokenizer"] = "google-bert/bert-base-uncased"  # The published weights come without one.
        return needs

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        image, text = encode(self.image_encoder, batch), read(batch, "input_ids")
        output = self.network(
            input_ids=text,
            attention_mask=read(batch, "text_mask"),
            visual_embeds=image.tokens,
            visual_attention_mask=image.mask,
        )
        return self.heads(States(output.pooler_output, output.last_hidden_state[:, : text.shape[1]]), batch)

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config)


def _from_bert(bert: Any, image_size: int) -> Any:
    """As in the paper, the image's segment and position vectors start as copies of the text's."""
    settings = {name: getattr(bert.config, name) for name in _LIKE_BERT} | {"visual_embedding_dim": image_size}
    config = transformers_zoo.make_config(None, settings, {"model_type": "visual_bert"})
    network, weights = transformers_zoo.build("VisualBertModel", None, config, False), bert.state_dict()
    for name in ("token_type_embeddings", "position_embeddings"):
        weights[f"embeddings.visual_{name}.weight"] = weights[f"embeddings.{name}.weight"]
    new = {name: value for name, value in network.state_dict().items() if "visual_projection" in name}
    network.load_state_dict(weights | new)
    if source := source_of(next(bert.parameters())):  # Its own weights are no checkpoint's, so they are always saved.
        note_source((own for name, own in network.named_parameters() if name not in new), Source(None, source.name))
    return network


class ViLT(Composed):
    """Runs one transformer over words and image patches, with no image encoder before it (Kim et al., 2021).

    Args:
        image_shape: The channels, height and width of an image. The dataset fills it in.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        name: A ViLT on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        pad_id: The id of the padding token. The dataset fills it in.
        image_pairs: Whether a sample has two images. Each is then read with the text. The dataset fills it in.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        image_shape: Sequence[int],
        heads: HeadMap,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        image_pairs: bool = False,
    ) -> None:
        super().__init__()
        defaults = {"model_type": "vilt", "vocab_size": vocab_size, "pad_token_id": pad_id}
        defaults |= {"num_channels": image_shape[0], "image_size": image_shape[1]}
        given = transformers_zoo.make_config(name, config, defaults)
        if given.model_type != "vilt":
            raise ValueError(f"it starts from a ViLT, and not from a {given.model_type}.")
        if given.patch_size > min(image_shape[1:]):
            raise ValueError(f"config.patch_size is {given.patch_size}, more than an image of {list(image_shape)}.")
        self.network = transformers_zoo.build("ViltModel", name, given, pretrained)
        transformers_zoo.check_vocabulary(self.network, vocab_size)
        self.heads = Heads(heads, given.hidden_size, self.network.get_input_embeddings())
        self.reads_image_pairs = image_pairs
        self.both_images = BothImages(given.hidden_size) if image_pairs else None
        self._declare()

    @staticmethod
    def data_needs(name: str | None = None, config: dict[str, Any] | None = None) -> Needs:
        size = transformers_zoo.make_config(name, config, {"model_type": "vilt"}).image_size
        image = {"image": {"size": size, "mean": [0.5] * 3, "std": [0.5] * 3}}
        return image | transformers_zoo.text_needs(name, config, {"model_type": "vilt"})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.both_images:
            return self.heads(States(self.both_images.pool(lambda own: self._states(own).pooled, batch)), batch)
        return self.heads(self._states(batch), batch)

    def _states(self, batch: Batch) -> States:
        patches, text = self._patches(read(batch, "image")), read(batch, "input_ids")
        network, seen = self.network, text.new_ones(patches.shape[:2])
        # Its own forward looks whether the mask masks anything, and so waits for the GPU.
        tokens, mask = network.embeddings(text, read(batch, "text_mask").long(), None, None, seen, None, patches)
        hidden = network.encoder(tokens, attention_mask=transformers_zoo.additive_mask(mask.bool(), tokens.dtype))[0]
        hidden = network.layernorm(hidden)
        return States(network.pooler(hidden), hidden[:, : text.shape[1]])

    def _patches(self, image: Tensor) -> Tensor:
        """The library's own way allows images of several sizes, and for that shuffles patches and waits for the GPU."""
        embeddings = self.network.embeddings
        patches, (first, rest) = embeddings.patch_embeddings(image), embeddings.position_embeddings.tensor_split([1], 1)
        side = self.network.config.image_size // self.network.config.patch_size
        places = rest.transpose(1, 2).unflatten(2, (side, side))
        if places.shape[2:] != patches.shape[2:]:
            places = nn.functional.interpolate(places, patches.shape[2:], mode="bilinear", align_corners=True)
        start = (embeddings.cls_token + first).expand(image.shape[0], -1, -1)
        return embeddings.dropout(torch.cat([start, (patches + places).flatten(2).transpose(1, 2)], 1))

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config)
