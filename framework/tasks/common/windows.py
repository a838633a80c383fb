"""Predicting for texts that are read through windows, however many those are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from framework.contracts import Batch, Output
from framework.data.processors.windows import WindowProcessor
from framework.errors import InputTooLarge
from framework.inference.model import TrainedModel

_TOKENS_AT_ONCE = 8192
_MOST_BY_DEFAULT = 32_768  # Tokens in one sample of a request.
_CHARACTERS_A_TOKEN = 32  # Far above any text's mean. A longer text is refused before it is tokenized.


def run_windows(model: TrainedModel, batch: Batch) -> Output:
    """Run the model on a few windows at a time, so that a book needs no more of its memory than a page."""
    windows, length = batch["input_ids"].shape
    step, outputs = max(1, _TOKENS_AT_ONCE // length), []
    for start in range(0, windows, step):
        rows = {name: own[start : start + step] for name, own in batch.items() if isinstance(own, Tensor)}
        outputs.append(model.run({**batch, **rows}))
    return {name: torch.cat([own[name] for own in outputs]) for name in outputs[0]}


def limit_tokens(
    processor: WindowProcessor, max_tokens: int | None, texts_of: Callable[[Mapping[str, Any]], Iterable[str]]
) -> Callable[[Mapping[str, Any]], None]:
    """Return the check for a task's `limit_requests`. `texts_of` gives a sample's texts."""
    most = max_tokens or _MOST_BY_DEFAULT

    def check(sample: Mapping[str, Any]) -> None:
        for text in texts_of(sample):
            if len(text) > _CHARACTERS_A_TOKEN * most or len(processor.tokens(text)) > most:
                raise InputTooLarge(f"A text has over {most:,} tokens (--max-tokens). Send it in parts.")

    return check
