"""Conversations and their images as items, and generated tokens as text."""

import os
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from pydantic import PositiveInt

from framework.data.processors.base import Item
from framework.data.processors.image import ImageProcessor
from framework.data.processors.image_io import read_image, upright_rgb
from framework.errors import DataError
from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.chat_template import (
    IMAGE,
    QUESTION,
    USUAL_DATE,
    ChatTemplate,
    Message,
    reasoning_of,
    with_images_marked,
)
from framework.tasks.language.processing.encoder import ChatEncoder, Encoded
from framework.tasks.language.processing.text_format import TextFormat
from framework.tasks.language.processing.token_batches import UNSCORED, collate_tokens
from framework.utils.seeding import key

_CONTEXT = 2  # Tokens before an answer, by which it is found again among the tokens of images.


Reasoning = Literal["keep", "drop", "template"]


class ChatProcessor:
    """Turns a conversation and its images into tokens, and generated tokens into text.

    The datasets `Chat` and `Text` build it and fill in its arguments, and a saved model holds it.

    Args:
        tokenizer: The files of the tokenizer.
        max_length: The most tokens in a sample.
        template: The chat template, if it is not the tokenizer's. An empty one leaves texts as they are.
        system: The system prompt of conversations that have none.
        prompt_prefix: Text that is put before each of the user's turns.
        prompt_suffix: Text that is put after each of the user's turns.
        seq2seq: Whether the model has an encoder, which reads the prompt.
        continues: Whether the model continues plain text, in place of answering.
        own_images: Whether images go to the pretrained model's own processor.
        image_tokens: The number of tokens that stand for an image, in a model that is joined to an image encoder.
        image_processor: Turns each image into a tensor, for such a model.
        date: The day that the chat template is told, so that the result does not depend on the clock.
        template_options: The chat template's own variables, such as `{reasoning_effort: low}`.
        reasoning: What happens to the reasoning of the last answer. `keep` scores it, `drop` leaves it out, and
            `template` lets the chat template decide.
        thinks: Whether a prompt asks for reasoning. By default the template decides.
        checkpoint_stops: The tokens at which the pretrained checkpoint ends a text.
        add_special_tokens: Whether a text for a vision-language model starts with the BOS token where its processor
            adds one.
        cuts_prompts: Whether `predict` may cut a prompt for an encoder at `max_length`.
    """

    def __init__(
        self,
        tokenizer: dict[str, str] | TextFormat,
        max_length: PositiveInt,
        template: str | None = None,
        system: str | None = None,
        prompt_prefix: str = "",
        prompt_suffix: str = "",
        seq2seq: bool = False,
        continues: bool = False,
        own_images: bool = False,
        image_tokens: PositiveInt | None = None,
        image_processor: ImageProcessor | None = None,
        date: str = USUAL_DATE,
        template_options: dict[str, Any] | None = None,
        reasoning: Reasoning = "template",
        thinks: bool | None = None,
        checkpoint_stops: list[int] | None = None,
        add_special_tokens: bool = False,
        cuts_prompts: bool = True,
    ) -> None:
        self.format = tokenizer if isinstance(tokenizer, TextFormat) else TextFormat(tokenizer, own_images)
        self.system, self.prefix, self.suffix, self.continues = system, prompt_prefix, prompt_suffix, continues
        self._template, self.reasoning, self.thinks = template, reasoning, thinks
        self.encoder = ChatEncoder(
            self.format,
            self._models_template() if template is None else template or None,
            max_length,
            seq2seq,
            takes_parts=own_images,
            marks_images=bool(image_tokens),
            date=date,
            options=template_options or {},
            keeps_reasoning=reasoning == "keep",
            checkpoint_stops=checkpoint_stops or [],
            add_special_tokens=add_special_tokens,
        )
        self._image_tokens, self._image_processor = image_tokens, image_processor
        self.cuts_prompts = cuts_prompts
        self.reads_images = own_images or bool(image_tokens)

    def _models_template(self) -> Any:
        own = self.format.processor.chat_template
        if not isinstance(own, str) or not (self.system or self.prefix or self.suffix):
            return own
        return None if template_text.is_plain(own) else template_text.without_frame(own)

    def export_arguments(self) -> dict[str, Any]:
        encoder = self.encoder
        return {
            "tokenizer": self.format.files,
            "max_length": encoder.max_length,
            "template": self._template,
            "system": self.system,
            "prompt_prefix": self.prefix,
            "prompt_suffix": self.suffix,
            "seq2seq": encoder.seq2seq,
            "continues": self.continues,
            "own_images": encoder.takes_parts,
            "image_tokens": self._image_tokens,
            "image_processor": self._image_processor,
            "date": encoder.date,
            "template_options": dict(encoder.options),
            "reasoning": self.reasoning,
            "thinks": self.thinks,
            "checkpoint_stops": list(encoder.checkpoint_stops),
            "add_special_tokens": encoder.add_special_tokens,
            "cuts_prompts": self.cuts_prompts,
        }

    def info(self) -> dict[str, Any]:
        tokenizer = self.format.tokenizer
        pad_id = next((number for number in (tokenizer.pad_token_id, tokenizer.eos_token_id) if number is not None), 0)
        info = {"vocab_size": len(tokenizer), "pad_id": pad_id, "eos_id": tokenizer.eos_token_id}
        if language := self.format.language_tokens():
            info["language_tokens"] = language
        return info | ({"image_shape": self._image_processor.shape} if self._image_processor else {})

    @property
    def stop_ids(self) -> list[int]:
        return [self.format.tokenizer.eos_token_id] if self.continues else self.encoder.stop_ids

    def framed(self, messages: Sequence[Message], images: int) -> list[Message]:
        """Add the system prompt, the text around each question, a mark for each image, and the template's mode."""
        options = messages[0].get("options", {})
        own = list(map(self._framed_turn, messages))
        if self.system and own[0]["role"] != "system":
            own.insert(0, {"role": "system", "content": self.system})
        # A model that can answer in both ways is trained in the mode that fits each row.
        thinks = has_reasoning(own) if own[-1]["role"] == "assistant" else self.thinks
        if self.reasoning != "template" and thinks is not None and "enable_thinking" not in self.encoder.options:
            options = {"enable_thinking": thinks} | options
        own[0] = own[0] | {"options": options}
        return with_images_marked(own, images) if self.reads_images else own

    def _framed_turn(self, message: Message) -> Message:
        if message["role"] == "user":
            return message | {"content": self.prefix + message["content"] + self.suffix}
        if message["role"] == "assistant" and self.reasoning == "drop":
            rest = {key: value for key, value in message.items() if key != "reasoning_content"}
            return rest | {"content": reasoning_of(message)[1]}
        return message

    def example(
        self, messages: Sequence[Message], images: Sequence[Any] = (), training: bool = False, to_the_end: bool = False
    ) -> dict[str, Any]:
        """The item on which a loss is taken. `to_the_end` scores what the template writes after the last mark too."""
        encoded = self.encoder.encode(self.framed(messages, len(images)), to_the_end)
        if encoded.source is not None:
            return {"input_ids": torch.tensor(encoded.source), "targets": torch.tensor(encoded.ids)}
        item = self._inputs(encoded.text, encoded.ids, self._read(images, training), training)
        ids, spans = item["input_ids"], _found_again(encoded, item["input_ids"].tolist()) if images else encoded.scored
        targets = torch.full((length := spans[-1].stop - 1,), UNSCORED)
        for span in spans:
            targets[span.start - 1 : span.stop - 1] = ids[span.start : span.stop]
        per_token = {name: row[:length] for name, row in item.get("per_token", {}).items()}
        return item | {"input_ids": ids[:length], "targets": targets, "per_token": per_token}

    def prompt(self, messages: Sequence[Message], images: Sequence[Any] = ()) -> dict[str, Any]:
        """The item from which an answer is generated."""
        if self.continues:
            return self.continuation(self.encoder.opening(messages[-1]["content"]))
        text, ids = self.encoder.prompt(self.framed(messages, len(images)))
        pictures = self._read(images, False)
        noise_key = key(*ids, *(zlib.crc32(picture.tobytes()) for picture in pictures))
        return self._inputs(text, ids, pictures, False) | {
            "noise_key": noise_key,
            "is_cut": self.encoder.cuts(text, ids),
        }

    def continuation(self, ids: list[int]) -> dict[str, Any]:
        return {"input_ids": torch.tensor(ids), "noise_key": key(*ids)}

    def collate(self, items: Sequence[Item], packed: bool = False, shares_prefixes: bool = False) -> dict[str, Any]:
        """Join items into a batch.

        Args:
            items: What `example` or `prompt` returns.
            packed: Whether the model lays the items end to end, in place of padding them.
            shares_prefixes: Whether the tokens with which several items begin, such as a prompt, are computed once,
                if they are packed. That changes nothing but rounding, in a model without dropout.
        """
        batch = collate_tokens(items, packed, shares_prefixes)
        return batch | ({} if "targets" in items[0] else {"stop_ids": self.stop_ids})

    def decode(self, ids: Sequence[int]) -> str:
        """Marks that are part of an answer stay, such as those around a tool call."""
        text: str = self.format.tokenizer.decode([number for number in ids if number not in self.unwritten_ids])
        return text if self.continues else text.strip()

    @cached_property
    def unwritten_ids(self) -> set[int]:
        """The special tokens that are never part of a text."""
        tokenizer = self.format.tokenizer
        named = {getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad", "unk", "cls", "sep", "mask")}
        return {*named, *self.stop_ids, *self.format.language_tokens().values()} - {None}

    def answer_in(self, text: str) -> dict[str, str]:
        """What the model wrote, as the `text` of its answer and, where it thinks first, its `reasoning`."""
        if not self.thinks:
            return {"text": text.removeprefix(self.lead_in).lstrip() if self.lead_in else text}
        before, between = self.around_reasoning
        if not between or between not in text:
            return {"text": text, "reasoning": ""}
        reasoning, _, answer = text.partition(between)
        return {"text": answer.strip(), "reasoning": reasoning.removeprefix(before).strip()}

    @cached_property
    def lead_in(self) -> str:
        """What a model that does not think generates before each answer."""
        template = self._answers_template
        return template.lead_in() if template and self.thinks is False else ""

    @cached_property
    def around_reasoning(self) -> tuple[str, str]:
        """What a model that thinks generates before its reasoning, and between that and its answer."""
        template = self._answers_template
        return template.around_reasoning() if template else ("<think>", "</think>")

    @property
    def _answers_template(self) -> ChatTemplate | None:
        return None if self.encoder.seq2seq or self.continues else self.encoder.template

    def reference(self, answer: Message) -> str:
        """The `text` that a model would give which knows this answer by heart."""
        if "tool_calls" in answer:
            encoded = self.encoder.encode(self.framed([QUESTION, answer], 0))
            ids = [number for span in encoded.scored for number in encoded.ids[span.start : span.stop - 1]]
            return self.answer_in(self.decode(ids))["text"]
        is_apart = self.thinks or self.reasoning == "drop"
        return str(reasoning_of(answer)[1] if is_apart else answer["content"]).strip()

    def _read(self, images: Sequence[Any], training: bool) -> list[Image.Image]:
        ours = self._image_processor

        def read(image: Any) -> Image.Image:
            if isinstance(image, Image.Image):
                return upright_rgb(image, ours.max_value if ours else None)
            if not isinstance(image, str | os.PathLike | bytes):
                raise DataError(f"An image must be a path or a Pillow image, not {type(image).__name__}.")
            source = image if isinstance(image, bytes) else Path(image)
            return ours.read_file(source, None, training) if ours else read_image(source)

        return list(map(read, images))

    def _inputs(self, text: str, ids: list[int], images: list[Image.Image], training: bool) -> dict[str, Any]:
        if not images:
            return {"input_ids": torch.tensor(ids)}
        if self._image_processor is None:
            return self._by_own_processor(text, images)
        is_image = torch.tensor(ids) == self.encoder.backend.token_to_id(IMAGE)
        repeats = torch.where(is_image, self._image_tokens or 1, 1)
        return {
            "input_ids": torch.tensor(ids).masked_fill(is_image, 0).repeat_interleave(repeats),
            "per_token": {"image_mask": is_image.repeat_interleave(repeats)},
            "vision": {"image": torch.stack([self._image_processor(image, training)["image"] for image in images])},
        }

    def _by_own_processor(self, text: str, images: list[Image.Image]) -> dict[str, Any]:
        options = {"add_special_tokens": self.encoder.adds_marks(text), "return_tensors": "pt"}
        given = dict(self.format.processor(text=[text], images=[images], **options))
        ids, _ = given.pop("input_ids")[0], given.pop("attention_mask", None)
        per_token = {name: given.pop(name)[0] for name in list(given) if name.endswith("token_type_ids")}
        return {"input_ids": ids, "per_token": per_token, "vision": given}


def has_reasoning(messages: Sequence[Message]) -> bool:
    """Whether the assistant thinks after the user's last turn. Templates leave out what it thought before that."""
    latest = takewhile(lambda message: message["role"] != "user", reversed(messages))
    return any(message["role"] == "assistant" and reasoning_of(message)[0] for message in latest)


def _found_again(encoded: Encoded, expanded: list[int]) -> list[range]:
    """The scored spans, once each image has become many tokens. Those only ever move an answer further back."""
    spans, shift = [], 0
    for span in encoded.scored:
        before = min(_CONTEXT, span.start) if encoded.text else 0
        sought = encoded.ids[span.start - before : span.stop]
        shifts = range(shift, len(expanded) - span.stop + 1) if encoded.text else [len(expanded) - span.stop]
        found = next((own for own in shifts if expanded[span.start - before + own : span.stop + own] == sought), None)
        if found is None:
            raise DataError("The model's processor changes the tokens of an answer, so they cannot be scored.")
        shift = found
        spans.append(range(span.start + shift, span.stop + shift))
    return spans
