"""What the models that generate text share."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import ConfigError
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.four_bit import Quantization
from framework.models.pretrained.stored_weights import note_stored_weights
from framework.tasks.language.generation.decoding import (
    Decoder,
    DecodingRow,
    checkpoint_defaults,
    round_size,
    set_defaults,
)
from framework.tasks.language.generation.fast_generator import FastGenerator
from framework.tasks.language.models.experts import balance_of
from framework.tasks.language.models.layout import Layout
from framework.tasks.language.models.packing import prepare_packing
from framework.tasks.language.models.token_loss import Places, token_log_probs, token_loss
from framework.utils.console import EVERY_RANK, log
from framework.utils.files import MODEL_FILE

Dtype = Literal["auto", "float32", "bfloat16"]  # A run settles `auto`. Outside a run, it is float32.
_WITH_EXPERTS = ("mixtral", "qwen3_moe")


class LanguageModel(nn.Module):
    """The base of models that generate text.

    It gives `token_loss`, the sum over a micro-batch's scored tokens. For a batch of prompts, it gives `tokens`.

    Args:
        name: The model on the hub or in a folder. Without it, a new model of `config.model_type` is built.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        dtype: The type in which the weights are held. `auto` takes `bfloat16` for a frozen base model in a run that
            computes in it.
        activation_checkpointing: Whether each layer is computed again in the backward pass, to save memory. It is also
            called gradient checkpointing.
        generation_defaults: The checkpoint's own settings for generation. Lockstep fills it in.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        pad_id: The id of the padding token. The dataset fills it in.
        eos_id: The id of the token that ends a text. The dataset fills it in.
        language_tokens: The tokens that start a text in the target language. The dataset fills it in.
        quantize: With `nf4`, bitsandbytes holds the pretrained linear layers in four bits. It needs `lora`.
    """

    accepts_lora = generates = True
    _model_class: ClassVar[str] = "AutoModelForCausalLM"
    _new_type: ClassVar[str] = "gpt2"
    _has_only_text: ClassVar[bool] = True

    def __init__(
        self,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        dtype: Dtype = "auto",
        activation_checkpointing: bool = False,
        generation_defaults: dict[str, Any] | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        eos_id: int | None = None,
        language_tokens: dict[str, int] | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        super().__init__()
        tokens = {"vocab_size": vocab_size, "pad_token_id": pad_id, "eos_token_id": eos_id}
        given = transformers_zoo.derived_config(name, config, {"model_type": self._new_type, **tokens})
        if given.is_encoder_decoder and getattr(given, "decoder_start_token_id", None) is None:
            given.decoder_start_token_id = pad_id
        is_read_later = bool(name and pretrained) and torch.get_default_device().type == "meta"
        held_in = torch.bfloat16 if dtype == "bfloat16" else torch.float32
        self.network = transformers_zoo.build(
            self._class_name(), name, given, pretrained and not is_read_later, held_in, quantize
        )
        if name and is_read_later:
            note_stored_weights(self.network, name)
        transformers_zoo.check_vocabulary(self.network, vocab_size)
        if generation_defaults is None:
            generation_defaults = checkpoint_defaults(self.network) | (language_tokens or {})
        self._balance = balance_of(self.network.config)
        self.generation_defaults = set_defaults(self.network, generation_defaults)
        self._packs, self._has_said_so, self._has_warned = prepare_packing(self.network), False, False
        self._fast_generator, self._layout = FastGenerator(), Layout(self.network.config.get_text_config())
        # The work of experts and images depends on the data, and a checkpointed layer reads the generator's state.
        is_fixed_work = given.model_type not in _WITH_EXPERTS and self._has_only_text and not activation_checkpointing
        self.graph_safe = self._packs and is_fixed_work and type(self).forward is LanguageModel.forward
        self._fixed_shapes = False
        _fuse_activations(self.network)
        if activation_checkpointing:
            newer = getattr(self.network, "activation_checkpointing_enable", None)
            (newer or self.network.gradient_checkpointing_enable)({"use_reentrant": False})

    @staticmethod
    def check_arguments(name: str | None = None) -> None:
        """transformers would say only that such a folder has no config."""
        own = (MODEL_FILE, "run.json", "adapter_config.json")
        if name and any(Path(name, file).is_file() for file in own) and not Path(name, "config.json").exists():
            raise ValueError(
                f"{name} is a run or an adapter. Go on from a run with checkpoint.init_from, or name what "
                "`lockstep export RUN --format transformers` writes."
            )

    @classmethod
    def data_needs(
        cls, name: str | None = None, pretrained: bool = True, config: dict[str, Any] | None = None
    ) -> Needs:
        given = transformers_zoo.make_config(name, config, {"model_type": cls._new_type})
        cls._check_kind(given)
        own = {"tokenizer": name, "is_pretrained": bool(name and pretrained), "positions": _positions(given)}
        return {"tokens": own | {"seq2seq": given.is_encoder_decoder}}

    @classmethod
    def _check_kind(cls, config: Any) -> None:
        raise NotImplementedError

    def _class_name(self) -> str:
        return self._model_class

    def train(self, mode: bool = True) -> Self:
        if mode:  # Training needs the memory that an evaluation's graphs and cache hold.
            self._fast_generator.release()
        return super().train(mode)

    def forward(self, batch: Batch) -> dict[str, Any]:
        if "generation" in batch:
            rows = self._generate(batch)
            return {"tokens": [row.generated for row in rows], "stop_tokens": [row.stop_token for row in rows]}
        if not (self._balance and self.training) or "log_prob_temperature" in batch:
            return self._scored(batch)
        with self._balance.recording(self.network) as router_logits:
            output = self._scored(batch)
        return output | {"balance_loss": self._balance.loss(router_logits, batch)}

    def _scored(self, batch: Batch) -> dict[str, Any]:
        if "rows" in batch:
            return self._output_of(batch, {})
        if "scored" not in batch:
            raise ConfigError(f"model: {type(self).__name__} needs the batches of dataset=chat or dataset=text.")
        if self._packs:
            return self._output_of(self._arranged(batch), batch)
        if batch["packed"] and not self._has_said_so:
            self._has_said_so = True
            log.info(f"A {self.network.config.model_type} cannot keep packed samples apart, so they are padded.")
        inputs, scored = self._padded_inputs(batch) | {"use_cache": False}, batch["scored"]
        return self._output(inputs, scored, batch["targets"][scored], batch)

    def _output(self, inputs: dict[str, Any], places: Places, targets: Tensor, batch: Batch) -> dict[str, Any]:
        if "log_prob_temperature" not in batch:
            return {"token_loss": token_loss(self.network, inputs, places, targets)}
        values = token_log_probs(self.network, inputs, places, targets, batch["log_prob_temperature"])
        return {"log_probs": values.new_zeros(batch["targets"].shape).index_put(tuple(batch["scored"]), values)}

    def use_fixed_shapes(self) -> None:
        """Fill each training batch up to one of a few sizes, if CUDA graphs could replay those."""
        self._fixed_shapes = self.graph_safe

    def graph_inputs(self, batch: Batch) -> Batch:
        """The batch as the network reads it, with the samples' lengths in tensors. `forward` takes this too."""
        if not self.graph_safe:
            return batch
        return self._arranged(batch) | {name: batch[name] for name in batch.keys() & {"task"}}

    def _arranged(self, batch: Batch) -> dict[str, Any]:
        kind = batch["input_ids"].device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.network.dtype
        is_replayed = self._fixed_shapes and self.training and "log_prob_temperature" not in batch
        return self._layout.arrange(batch, dtype, is_replayed)

    def _output_of(self, arranged: Batch, batch: Batch) -> dict[str, Any]:
        inputs = self._with_images(arranged["rows"], batch) | arranged["arguments"] | {"use_cache": False}
        return self._output(inputs, arranged["scored"], arranged["targets"], batch)

    def _padded_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the inputs of a network that cannot be packed."""
        rows = {"input_ids": batch["input_ids"], **batch.get("per_token", {})}
        return self._with_images(rows, batch) | {"attention_mask": batch["text_mask"].long()}

    def _with_images(self, rows: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        return rows

    def _generate(self, batch: Batch) -> list[DecodingRow]:
        prompts = zip(batch["input_ids"].tolist(), batch["text_lengths"], batch["noise_key"], strict=True)
        rows = [DecodingRow(ids[:length], noise_key, []) for ids, length, noise_key in prompts]
        for row, listener in zip(rows, batch.get("on_tokens", ()), strict=False):
            row.on_tokens = listener
        own = self.generation_defaults.get("eos_token_id", [])
        stop_ids = [*batch["stop_ids"], *(own if isinstance(own, list) else [own])]
        device = batch["input_ids"].device
        decoder = Decoder(
            self.network,
            batch["generation"],
            self.generation_defaults,
            stop_ids,
            device,
            lambda own: self._prompt_inputs(own, batch),
            self._fast_generator if self._packs else None,
        )
        if room := self.room_for(batch):
            self._warn_of_lost_starts(
                max(batch["text_lengths"]), room - round_size(batch["generation"]["max_new_tokens"], room)
            )
        decoder.generate(rows, room)
        return rows

    def _warn_of_lost_starts(self, longest: int, kept: int) -> None:
        if longest > kept and not self._has_warned:
            self._has_warned = True
            message = f"A prompt has {longest:,} tokens. The model has room for the last {kept:,}, and loses its start."
            log.warning(message, extra=EVERY_RANK)

    def room_for(self, batch: Batch) -> int | None:
        """Return the positions for a prompt and its answer, or None if a text cannot be generated in rounds."""
        return _positions(self.network.config)

    def _prompt_inputs(self, prompts: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        return prompts

    def _refuse_overflow(self, prompt: int, batch: Batch) -> None:
        most, positions = batch["generation"]["max_new_tokens"], _positions(self.network.config)
        if positions and prompt + most > positions:
            raise ConfigError(
                f"generation.max_new_tokens: {most:,} after a prompt of {prompt:,} tokens are more than the model's "
                f"{positions:,} positions. Lower it."
            )

    def export_arguments(self) -> dict[str, Any]:
        own = {"generation_defaults": self.generation_defaults, "activation_checkpointing": False}
        return transformers_zoo.saved_config(self.network.config) | own


def language_model_in(module: nn.Module) -> LanguageModel | None:
    """Return the module itself or, for a module of the user's, the only language model that it holds."""
    found = [part for part in module.modules() if isinstance(part, LanguageModel)]
    return found[0] if len(found) == 1 else None


def _positions(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _fuse_activations(network: nn.Module) -> None:
    """GPT-2's GELU is eight operations in Python, each of which keeps a tensor. Torch has the same function as one."""
    for name, module in list(network.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            network.set_submodule(name, nn.GELU("tanh"))
