"""The limit on a prompt's tokens. A tokenizer takes 200 bytes a character, so it never gets a long text whole."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import HTTPException

from framework.data.processors.chat import ChatProcessor
from framework.inference.model import TrainedModel

_MOST_BY_DEFAULT = 8192
_CHARACTERS_A_TOKEN = 32  # Far above any text's mean. A tokenizer may make nothing of a megabyte of spaces.
_PIECE = 16_384  # Characters.


class PromptLimit:
    def __init__(self, model: TrainedModel, processor: ChatProcessor, max_tokens: int | None) -> None:
        self._tokenizer = processor.format.copy_of_backend()
        self.most = max_tokens or min(_tokens_read(model, processor) or _MOST_BY_DEFAULT, _MOST_BY_DEFAULT)

    def check(self, sample: Mapping[str, Any]) -> None:
        tokens = characters = 0
        for piece in _pieces(sample):
            characters += len(piece)
            tokens += max(1, len(self._tokenizer.encode(piece, add_special_tokens=False)))
            if tokens > self.most or characters > _CHARACTERS_A_TOKEN * self.most:
                raise HTTPException(413, f"A prompt has over {self.most:,} tokens (--max-tokens). Shorten it.")


def _tokens_read(model: TrainedModel, processor: ChatProcessor) -> int | None:
    if processor.encoder.seq2seq:
        return processor.encoder.max_length
    config = getattr(getattr(model.module, "network", None), "config", None)
    return getattr(config.get_text_config(), "max_position_embeddings", None) if config else None


def _pieces(value: Any) -> Iterator[str]:
    """Of each text in a sample. Anything else but an image counts as one token."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str) and value:
            yield from (value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
        elif isinstance(value, list | Mapping) and value:
            waiting += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, bytes):
            yield ""
