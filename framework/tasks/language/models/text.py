"""Models that read text, and generate text."""

from typing import Any

from framework.contracts import Batch
from framework.models.pretrained import transformers_zoo
from framework.tasks.language.models.base import LanguageModel


class CausalLM(LanguageModel):
    """Runs a causal language model of transformers. A new model is a GPT-2, unless `config` names another type."""

    @classmethod
    def _check_kind(cls, config: Any) -> None:
        refuse_other_than_causal(config)


class Seq2Seq(LanguageModel):
    """Runs a language model that has an encoder and a decoder. A new model is a T5, unless `config.model_type` names
    another.
    """

    _model_class, _new_type = "AutoModelForSeq2SeqLM", "t5"

    @classmethod
    def _check_kind(cls, config: Any) -> None:
        if not config.is_encoder_decoder:
            raise ValueError(f"a {config.model_type} has no encoder and decoder. Use model=causal_lm.")

    def _padded_inputs(self, batch: Batch) -> dict[str, Any]:
        targets, shift = batch["targets"], getattr(self.network, "prepare_decoder_input_ids_from_labels", None)
        if shift and self.network.config.model_type in ("mbart", "plbart"):  # They start from the language's token.
            previous = shift(labels=targets)
        else:
            previous = targets.clamp(min=0).roll(1, 1)
            previous[:, 0].fill_(self.network.config.decoder_start_token_id)
        mask = transformers_zoo.attention_mask(self.network, batch["text_mask"])
        return {"input_ids": batch["input_ids"], "attention_mask": mask, "decoder_input_ids": previous}

    def room_for(self, batch: Batch) -> None:
        self._refuse_overflow(1, batch)


def refuse_other_than_causal(config: Any) -> None:
    """transformers builds a 'causal' BERT too, which sees the token that it is to predict."""
    library, kind = transformers_zoo.library(), config.model_type
    if config.is_encoder_decoder:
        raise ValueError(f"a {kind} has an encoder and a decoder. Use model=seq2seq.")
    if hasattr(config, "vision_config"):
        raise ValueError(f"a {kind} reads images itself. Use model=image_to_text, with no image_encoder.")
    is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"a {kind} is no causal model, so it cannot generate. Name one such as a GPT-2 or a Llama.")
