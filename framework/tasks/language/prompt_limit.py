"""What a prompt may hold. A tokenizer takes 200 bytes a character, so it never gets a long text whole."""

import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from framework.errors import DataError, InputTooLarge
from framework.inference.model import TrainedModel
from framework.tasks.language.models.base import language_model_in
from framework.tasks.language.processing.messages import as_messages
from framework.tasks.language.processing.processor import ChatProcessor

_MOST_BY_DEFAULT = 8192
_CHARACTERS_A_TOKEN = 32  # Far above any text's mean. A tokenizer may make nothing of a megabyte of spaces.
_PIECE = 16_384  # Characters.


class PromptLimit:
    def __init__(self, model: TrainedModel, processor: ChatProcessor, max_tokens: int | None) -> None:
        # A tokenizer changes its own settings at each call, so the model's cannot be shared.
        self._tokenizer, self._in_use = copy.copy(processor.format).tokenizer, threading.Lock()
        self.most = max_tokens or min(_tokens_read(model, processor) or _MOST_BY_DEFAULT, _MOST_BY_DEFAULT)

    def check(self, sample: Mapping[str, Any]) -> None:
        if odd := [name for name in ("messages", "tools") if not isinstance(sample.get(name, []), list)]:
            raise DataError(f"{odd[0]} must be a JSON list of objects.")
        tokens = characters = 0
        for piece in _pieces(sample):
            characters += len(piece)
            with self._in_use:
                tokens += max(1, len(self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)))
            if tokens > self.most or characters > _CHARACTERS_A_TOKEN * self.most:
                raise InputTooLarge(f"A prompt has over {self.most:,} tokens (--max-tokens). Shorten it.")
        if "messages" in sample:
            _refuse_held_images(sample["messages"])


def _refuse_held_images(messages: Any) -> None:
    """The model would open their paths."""
    try:
        _, held, _ = as_messages(messages, marks_images=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The prompt cannot be used: {error}.") from None
    if held:
        raise DataError("Send messages with texts alone, and their images in `images`.")


def _tokens_read(model: TrainedModel, processor: ChatProcessor) -> int | None:
    if processor.encoder.seq2seq:
        return processor.encoder.max_length
    config = getattr(getattr(language_model_in(model.module) or model.module, "network", None), "config", None)
    return getattr(config.get_text_config(), "max_position_embeddings", None) if config else None


def _pieces(sample: Mapping[str, Any]) -> Iterator[str]:
    """Yield the pieces of all that a template may print. That includes the keys of a tool's schema."""
    waiting = list(sample.values())
    while waiting:
        value = waiting.pop()
        if isinstance(value, str) and value:
            yield from (value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
        elif isinstance(value, list | Mapping) and value:
            waiting += [*value, *value.values()] if isinstance(value, Mapping) else value
        elif not isinstance(value, bytes):
            yield str(value)
