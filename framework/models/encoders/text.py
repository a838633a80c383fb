"""Text encoders. Each gives the same result however far a text is padded."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import ConfigError, abridge
from framework.models.encoders.base import Encoded, Encoder, masked_mean, read
from framework.models.encoders.packing import PACKABLE, run_packed
from framework.models.pretrained import texts, transformers_zoo


class BagOfWords(Encoder):
    """Encodes a text as the mean of its word vectors.

    Args:
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        size: The size of a word vector.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(self, vocab_size: int, size: PositiveInt = 300, frozen: bool = False) -> None:
        super().__init__()
        self.size, self.words = size, nn.Embedding(vocab_size, size)
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"text": {}}

    def forward(self, batch: Batch) -> Encoded:
        tokens, mask = self.words(read(batch, "input_ids")), read(batch, "text_mask")
        return Encoded(tokens, mask, masked_mean(tokens, mask))


class LSTMEncoder(Encoder):
    """Reads a text from left to right. The state after the last word stands for the text.

    Args:
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        size: The size of the state.
        word_size: The size of a word vector.
        layers: The number of layers.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        vocab_size: int,
        size: PositiveInt = 512,
        word_size: PositiveInt = 300,
        layers: PositiveInt = 1,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.words = size, nn.Embedding(vocab_size, word_size)
        self.lstm = nn.LSTM(word_size, size, layers, batch_first=True)
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"text": {}}

    def forward(self, batch: Batch) -> Encoded:
        # Not packed, which would make the host wait for the lengths.
        tokens, mask = self.lstm(self.words(read(batch, "input_ids")))[0], read(batch, "text_mask")
        return Encoded(tokens, mask, (tokens * _last(mask)[..., None]).sum(1))


def _last(mask: Any) -> Any:
    return mask & ~nn.functional.pad(mask[:, 1:], (0, 1))


def _is_packable(config: Any) -> bool:
    return config.model_type in PACKABLE and not getattr(config, "is_decoder", False)


class TransformersEncoder(Encoder):
    """Encodes a text with a model of transformers.

    Args:
        name: The model on the hub or in a folder. Without it, a new model of `config.model_type` is built, by default a
            BERT.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        pooling: How the tokens' vectors become one. In a causal model, `last` takes the place of `first`.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        pad_id: The id of the padding token. The dataset fills it in.
        packed: Whether short texts share a row on a CPU, which saves padding. `auto` does so for the models that allow
            it.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        pooling: Literal["first", "mean", "last", "max", "own"] = "first",
        frozen: bool = False,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        packed: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        defaults = {"model_type": "bert", "vocab_size": vocab_size, "pad_token_id": pad_id}
        self._config = transformers_zoo.make_config(name, config, defaults)
        self.packed = _is_packable(self._config) if packed == "auto" else packed
        if self.packed and not _is_packable(self._config):
            raise ValueError(f"packed is for the encoders {abridge(PACKABLE)}, not {self._config.model_type}.")
        network = transformers_zoo.build("AutoModel", name, self._config, pretrained)
        transformers_zoo.check_vocabulary(network, vocab_size)
        self.network = network.get_encoder() if self._config.is_encoder_decoder else network
        text = self._config.get_text_config() if hasattr(network, "text_model") else self._config
        self.network = getattr(self.network, "text_model", self.network)  # The text tower of a model such as CLIP.
        if getattr(self.network, "pooler", None) is not None and pooling != "own":
            self.network.pooler = None  # BERT's was trained to tell which sentence comes next.
        self.size, self._pooling = text.hidden_size, pooling
        self.uses_attention_mask = not texts.is_read_at_full_length(self._config)
        # Where a token sees only those before it, the first knows nothing of the text.
        if pooling == "first" and any(getattr(module, "is_causal", False) for module in self.network.modules()):
            self._pooling = "last"
        self.freeze_if(frozen)

    @staticmethod
    def data_needs(name: str | None = None, config: dict[str, Any] | None = None) -> Needs:
        return transformers_zoo.text_needs(name, config, {"model_type": "bert"})

    @staticmethod
    def can_pack(name: str | None = None, config: dict[str, Any] | None = None) -> bool:
        return _is_packable(transformers_zoo.make_config(name, config, {"model_type": "bert"}))

    @staticmethod
    def checkpoint_decides(
        name: str, pretrained: bool = True, config: dict[str, Any] | None = None, pooling: str | None = None
    ) -> dict[str, Any]:
        if not (name and pretrained):
            return {}
        given = transformers_zoo.make_config(name, config, {})
        needs = {"text": texts.padding_of(given)} if texts.is_read_at_full_length(given) else {}
        own = None if pooling else texts.pooling_of(name, given)
        return {"name": name, "needs": needs, "arguments": {"pooling": own} if own else {}}

    def forward(self, batch: Batch) -> Encoded:
        mask = read(batch, "text_mask")
        # Which text of a pair each token belongs to.
        types = batch.get("token_type_ids") if getattr(self._config, "type_vocab_size", 0) > 1 else None
        if self.packed and mask.is_cpu and not torch.compiler.is_compiling():  # A GPU would be asked for the lengths.
            tokens, pooler = (
                run_packed(self.network, read(batch, "input_ids"), mask, types),
                getattr(self.network, "pooler", None),
            )
            return Encoded(tokens, mask, self._pooled(tokens, mask, pooler and pooler(tokens)))
        attention_mask = transformers_zoo.attention_mask(self.network, mask) if self.uses_attention_mask else None
        segments = {} if types is None else {"token_type_ids": types}
        output = self.network(input_ids=read(batch, "input_ids"), attention_mask=attention_mask, **segments)
        tokens = output.last_hidden_state
        return Encoded(tokens, mask, self._pooled(tokens, mask, getattr(output, "pooler_output", None)))

    def _pooled(self, tokens: Tensor, mask: Tensor, own: Tensor | None) -> Any:
        if self._pooling == "own":
            if own is None:
                raise ConfigError(f"model: {self._config.model_type} has no pooling of its own. Choose another.")
            return own
        if self._pooling == "first":
            return tokens[:, 0]
        if self._pooling == "max":
            return tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return masked_mean(tokens, mask if self._pooling == "mean" else _last(mask))

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self._config) | {"pooling": self._pooling}
