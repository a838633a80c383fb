"""Models that read images and text, and generate text."""

import math
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.base import encode, size_of
from framework.models.encoders.image import from_map
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.four_bit import Quantization
from framework.tasks.language.models.base import Dtype, LanguageModel
from framework.tasks.language.models.text import refuse_other_than_causal


class ImageToText(LanguageModel):
    """Runs a pretrained vision-language model, or joins an image encoder to a causal language model.

    Args:
        image_encoder: The encoder whose vectors the causal model `name` reads. Without it, `name` is a vision-language
            model.
        image_tokens: The number of tokens to which that encoder's output is averaged down.
    """

    _has_only_text = False

    def __init__(
        self,
        name: str | None = None,
        image_encoder: nn.Module | None = None,
        image_tokens: PositiveInt = 16,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        dtype: Dtype = "auto",
        activation_checkpointing: bool = False,
        generation_defaults: dict[str, Any] | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        eos_id: int | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        self._is_joined = image_encoder is not None
        shared = name, pretrained, config, dtype, activation_checkpointing, generation_defaults
        super().__init__(*shared, vocab_size, pad_id, eos_id, quantize=quantize)
        self.image_encoder, self._image_tokens = image_encoder, image_tokens
        self.network.get_input_embeddings().register_forward_hook(_with_gradient)
        if image_encoder is not None:
            size, width = size_of(image_encoder), self.network.get_input_embeddings().embedding_dim
            self.projection = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, width))

    @classmethod
    def data_needs(
        cls,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        image_encoder: Any = None,
        image_tokens: int = 16,
    ) -> Needs:
        given = transformers_zoo.make_config(name, config, {"model_type": cls._new_type})
        if image_encoder is not None:
            refuse_other_than_causal(given)
        elif not name or not hasattr(given, "vision_config"):
            raise ValueError(f"{name or 'a new model'} reads no images. Give it an encoder: model/image_encoder=timm.")
        elif given.is_encoder_decoder or not hasattr(given, "image_token_id"):
            raise ValueError(f"a {given.model_type} takes no images among its tokens, as a LLaVA or a SmolVLM does.")
        images = {"own_images": True} if image_encoder is None else {"image_tokens": image_tokens}
        return {"tokens": super().data_needs(name, pretrained, config)["tokens"] | images}

    @classmethod
    def _check_kind(cls, config: Any) -> None:
        pass

    def _class_name(self) -> str:
        return self._model_class if self._is_joined else "AutoModelForImageTextToText"

    @property
    def image_input_modules(self) -> list[nn.Module]:
        """Give the modules that a batch with no image skips."""
        if self.image_encoder is not None:
            return [self.image_encoder, self.projection]
        text = {*self.network.get_decoder().modules(), self.network.get_output_embeddings()}
        return [module for module in self.network.modules() if text.isdisjoint(module.modules())]

    def _with_images(self, rows: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        if self.image_encoder is None or "vision" not in batch:
            return rows | batch.get("vision", {})
        words, is_image = self.network.get_input_embeddings()(rows["input_ids"]), rows["image_mask"]
        tokens = _pooled(encode(self.image_encoder, batch["vision"]).tokens, self._image_tokens)
        vectors = self.projection(tokens).flatten(0, 1).to(words.dtype)
        # Indexing with the mask itself would wait for the device.
        numbers = (is_image.flatten().cumsum(0) - 1).clamp(min=0).view_as(is_image)
        return {"inputs_embeds": torch.where(is_image[..., None], vectors[numbers], words)}

    def room_for(self, batch: Batch) -> None:
        self._refuse_overflow(max(batch["text_lengths"]), batch)

    def _prompt_inputs(self, prompts: dict[str, Tensor], batch: Batch) -> dict[str, Any]:
        ids, width = prompts["input_ids"], prompts["input_ids"].shape[1]
        if not self._is_joined:  # A prompt may start with an image, whose token must not stand in the padding too.
            is_image = ids == self.network.config.image_token_id
            ids = ids.masked_fill(is_image & ~prompts["attention_mask"].bool(), 0)
        per_token = {
            name: torch.stack(
                [row.roll(width - length) for row, length in zip(rows, batch["text_lengths"], strict=True)]
            )
            for name, rows in batch.get("per_token", {}).items()
        }
        return prompts | self._with_images({"input_ids": ids, **per_token}, batch)


def _with_gradient(_: nn.Module, __: Any, words: Tensor) -> Tensor:
    """FSDP sums a layer's gradients later if its input needs none, which must not depend on a rank's having images."""
    return words.requires_grad_().clone() if torch.is_grad_enabled() and not words.requires_grad else words


def _pooled(tokens: Tensor, count: int) -> Tensor:
    """Averaged down to `count`: as a grid, where both numbers are squares."""
    side, grid = math.isqrt(tokens.shape[1]), math.isqrt(count)
    if (side**2, grid**2) == (tokens.shape[1], count):
        return from_map(tokens.transpose(1, 2).unflatten(2, (side, side)), grid).tokens
    shares = nn.functional.adaptive_avg_pool1d(torch.eye(tokens.shape[1], device=tokens.device), count)
    return shares.T.to(tokens.dtype) @ tokens
