"""A pretrained transformer that turns each text into one vector."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.encoders import unpadded
from framework.models.encoders.base import read
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.texts import read_settings
from framework.tasks.embedding.checkpoints import head_arguments, load_layers, text_settings
from framework.tasks.embedding.head import Head, Layer, Pooling

_WITH_ENCODER_CLASS = ("t5", "mt5", "umt5")
_POSITIONS_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_USUAL_LENGTH = 512  # This is for a model that states no limit.
_SHORTEST_SHARE = 0.75  # Of the longest text in a group that is padded together.

Texts = tuple[Tensor, Tensor, Tensor]  # The tokens, their mask, and the length of each prompt.


class TextEmbedder(nn.Module):
    """Gives a text's `embedding`. A model of sentence-transformers decides each argument that the config leaves out.

    Args:
        name: The model on the hub or in a folder: one of sentence-transformers, or a plain one of transformers.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        pooling: How the tokens' vectors become one. The results of several ways are joined. For a plain causal model,
            the default is `lasttoken`.
        include_prompt: Whether a prompt's tokens are pooled with the text's.
        layers: What follows the pooling, as in `[{type: Dense, out_features: 256}, {type: Normalize}]`. A `Dense` may
            also have `bias`, and an `activation`: `Tanh`, `ReLU`, `GELU`, `SiLU` or `Sigmoid`.
        truncate_dim: The number of leading dimensions that an embedding keeps. By default it keeps all.
        packed: Whether padding is left out on a CPU, where texts share a row or run in groups of a like length.
    """

    accepts_lora = graph_safe = True

    def __init__(
        self,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        pooling: Pooling | list[Pooling] = "mean",
        include_prompt: bool = True,
        layers: list[dict[str, Any]] | None = None,
        truncate_dim: PositiveInt | None = None,
        packed: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__()
        self.check_arguments(name, config, layers)
        given = transformers_zoo.make_config(name, config, {})
        has_encoder_class = given.model_type in _WITH_ENCODER_CLASS
        if (given.is_encoder_decoder and not has_encoder_class) or given.sub_configs:
            raise ValueError(f"{given.model_type} is no model of text alone with one stack of layers. Name another.")
        if hasattr(given, "use_cache"):
            given.use_cache = False
        kind = "AutoModelForTextEncoding" if has_encoder_class else "AutoModel"
        self.network = transformers_zoo.build(kind, name, given, pretrained)
        self.drops_pooler = "add_pooling_layer" in inspect.signature(type(self.network)).parameters
        if self.drops_pooler:
            self.network.pooler = None  # No embedding reads it.
        modes = [pooling] if isinstance(pooling, str) else pooling
        self.head = Head(given.hidden_size, modes, include_prompt, list(map(Layer.model_validate, layers or ())))
        if name and pretrained:
            load_layers(self.head, name)
        self.truncate_dim, self.packed = truncate_dim, bool(packed)
        self.graph_safe = transformers_zoo.takes_whole_mask(given)
        self._shares_rows = self.packed and unpadded.prepare(self.network)

    @property
    def calls_vary(self) -> bool:
        """Texts that cannot share a row run in groups, whose number follows from their lengths."""
        return self.packed and not self._shares_rows

    @staticmethod
    def check_arguments(
        name: str | None = None, config: dict[str, Any] | None = None, layers: list[dict[str, Any]] | None = None
    ) -> None:
        if not name and "model_type" not in (config or {}):
            raise ValueError("it needs a name.")
        for layer in layers or ():
            try:
                Layer.model_validate(layer)
            except ValueError:
                raise ValueError(
                    f"layers: {layer} is neither a Dense nor a Normalize, as the reference has them."
                ) from None

    @staticmethod
    def can_pack() -> bool:
        return True

    @staticmethod
    def data_needs(name: str, config: dict[str, Any] | None = None) -> Needs:
        positions = _positions(transformers_zoo.make_config(name, config, {}))
        return {"text": {"tokenizer": name} | ({"max_length": positions} if positions else {})}

    @staticmethod
    def checkpoint_decides(
        name: str, config: dict[str, Any] | None = None, layers: list[dict[str, Any]] | None = None
    ) -> dict[str, Any]:
        if not name:
            return {}
        arguments, text = head_arguments(name, layers is not None), text_settings(name)
        given = transformers_zoo.make_config(name, config, {})
        if arguments is None:
            is_causal = (given.architectures or [""])[0].endswith(("ForCausalLM", "LMHeadModel"))
            arguments = {"pooling": "lasttoken" if is_causal and getattr(given, "is_causal", True) else "mean"}
        if not text["usual_length"]:
            stated = (read_settings(name, "tokenizer_config.json") or {}).get("model_max_length")
            limits = [int(limit) for limit in (stated, _positions(given)) if limit and limit < 1e9]
            text["usual_length"] = min(limits, default=_USUAL_LENGTH)
        return {"name": name, "needs": {"text": text}, "arguments": arguments}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """For pairs, it also gives `pairs`, the embeddings of each sample's other texts, and their `similarities`."""
        ids = read(batch, "input_ids")
        prompts = torch.zeros_like(ids[:, 0]) if self.head.include_prompt else read(batch, "prompt_lengths")
        first = ids, read(batch, "text_mask"), prompts
        if "pair_ids" not in batch:
            return {"embedding": self._embed([first])[0]}
        embedding, others = self._embed([first, (batch["pair_ids"], batch["pair_mask"], batch["pair_prompt_lengths"])])
        pairs = nn.functional.embedding(batch["pair_rows"], others)
        similarities = nn.functional.cosine_similarity(embedding[:, None], pairs, dim=2)
        return {"embedding": embedding, "pairs": pairs, "similarities": similarities}

    def export_arguments(self) -> dict[str, Any]:
        head, layers = self.head, [own.model_dump(exclude={"path"}, exclude_unset=True) for own in self.head.specs]
        own = {"pooling": head.pooling, "include_prompt": head.include_prompt, "layers": layers}
        return transformers_zoo.saved_config(self.network.config) | own | {"truncate_dim": self.truncate_dim}

    def _embed(self, blocks: list[Texts]) -> list[Tensor]:
        # Any other device would be asked for the lengths.
        if not self.packed or not blocks[0][0].is_cpu or torch.compiler.is_compiling():
            return [self._padded(*block)[:, : self.truncate_dim] for block in blocks]
        width = max(ids.shape[1] for ids, _, _ in blocks)
        ids, mask = (
            torch.cat([nn.functional.pad(own[n], (0, width - own[n].shape[1])) for own in blocks]) for n in (0, 1)
        )
        prompts, rows = torch.cat([own[2] for own in blocks]), torch.arange(len(ids))
        if not self.training:  # Many queries may have one passage. In training, each copy has its own dropout.
            texts, rows = torch.cat([ids.masked_fill(~mask, -1), prompts[:, None]], 1).unique(
                dim=0, return_inverse=True
            )
            ids, mask, prompts = texts[:, :-1].clamp(min=0), texts[:, :-1] >= 0, texts[:, -1]
        embeddings = self._unpadded(ids, mask, prompts)[rows, : self.truncate_dim]
        return list(embeddings.split([len(own[0]) for own in blocks]))

    def _padded(self, ids: Tensor, mask: Tensor, prompts: Tensor) -> Tensor:
        output = self.network(input_ids=ids, attention_mask=transformers_zoo.attention_mask(self.network, mask))
        embeddings: Tensor = self.head(output.last_hidden_state, mask, prompts)
        return embeddings

    def _unpadded(self, ids: Tensor, mask: Tensor, prompts: Tensor) -> Tensor:
        if self._shares_rows:
            embeddings: Tensor = self.head(unpadded.run_end_to_end(self.network, ids, mask), mask, prompts)
            return embeddings
        groups = list(_by_length(mask.sum(1)))
        parts = [self._padded(ids[rows, :width], mask[rows, :width], prompts[rows]) for rows, width in groups]
        return torch.cat(parts)[torch.cat([rows for rows, _ in groups]).argsort()]


def _by_length(lengths: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Yield groups of texts of a like length, each with that of its longest."""
    lengths, order = lengths.sort(descending=True, stable=True)
    while len(order):
        count = int((lengths >= _SHORTEST_SHARE * lengths[0]).sum())
        yield order[:count], int(lengths[0])
        lengths, order = lengths[count:], order[count:]


def _positions(config: Any) -> int | None:
    positions: int = getattr(config, "max_position_embeddings", 0)
    return positions - 2 * (config.model_type in _POSITIONS_FROM_TWO) if positions > 0 else None
