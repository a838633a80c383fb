"""An encoder of transformers with its head over the vocabulary, which runs only where a token is to be guessed."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.encoders import unpadded
from framework.models.encoders.base import read
from framework.models.encoders.packing import PACKABLE
from framework.models.pretrained import transformers_zoo
from framework.utils.process_state import overriding

# The head of each of these reads one last hidden state at a time, and nothing else.
_HEAD_OF_STATES = (*PACKABLE, "albert", "camembert", "deberta", "deberta-v2", "modernbert", "mpnet")


class MaskedLM(nn.Module):
    """Guesses the tokens at a batch's `positions`, with any masked language model of transformers.

    With `targets`, it gives their summed cross-entropy as `token_loss`. Outside training, it gives the likeliest
    `tokens` of each position, with their `probabilities`.

    Args:
        name: The model on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture and tokenizer are taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        top_k: The number of guesses for each mask.
        packed: Whether a model that allows it, such as BERT or RoBERTa, computes no padding. `auto` does so on a CPU.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
    """

    accepts_lora = True

    def __init__(
        self,
        name: str | None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        top_k: PositiveInt = 5,
        packed: bool | Literal["auto"] = "auto",
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        given = transformers_zoo.make_config(name, config, {"model_type": "bert", "vocab_size": vocab_size})
        if type(given) not in transformers_zoo.library().MODEL_FOR_MASKED_LM_MAPPING:
            raise ValueError(f"{given.model_type} is no masked language model. Name an encoder such as BERT.")
        self.network = transformers_zoo.build("AutoModelForMaskedLM", name, given, pretrained)
        transformers_zoo.check_vocabulary(self.network, vocab_size)
        self._top_k, self.graph_safe = min(top_k, given.vocab_size), transformers_zoo.takes_whole_mask(given)
        self.packed = bool(packed) and unpadded.prepare(self.network)

    @staticmethod
    def can_pack() -> bool:
        return True

    @staticmethod
    def data_needs(name: str | None, config: dict[str, Any] | None = None) -> Needs:
        return transformers_zoo.text_needs(name, config, {"model_type": "bert"})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        scores = self._scores(read(batch, "input_ids"), read(batch, "text_mask"), read(batch, "positions")).float()
        output = {}
        if "targets" in batch:
            losses = nn.functional.cross_entropy(scores.flatten(0, 1), batch["targets"].flatten(), reduction="none")
            output = {"token_loss": losses.sum(), "losses": losses.view_as(batch["targets"])}
        if not self.training:
            probabilities, tokens = scores.softmax(-1).topk(self._top_k)
            output |= {"tokens": tokens, "probabilities": probabilities, "best": tokens[..., 0]}
        return output

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config)

    def _scores(self, input_ids: Tensor, mask: Tensor, positions: Tensor) -> Any:
        def picked(values: Tensor) -> Tensor:
            return values.gather(1, positions[..., None].expand(-1, -1, values.shape[2]))

        network, encoder = self.network, self.network.base_model
        if network.config.model_type not in _HEAD_OF_STATES:
            return picked(network(input_ids=input_ids, attention_mask=mask.long()).logits)
        if self.packed and mask.is_cpu and not torch.compiler.is_compiling():  # A GPU would be asked for the lengths.
            states = unpadded.run_end_to_end(encoder, input_ids, mask)
        else:
            states = encoder(input_ids=input_ids, attention_mask=transformers_zoo.attention_mask(network, mask))[0]
        # Each class has other names for the layers of its head, so its own forward runs them, on these states.
        given = transformers_zoo.library().modeling_outputs.BaseModelOutput(picked(states))
        with overriding(encoder, "forward", lambda *_, **__: given):
            return network(input_ids=input_ids).logits
