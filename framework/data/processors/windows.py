"""A text of any length as overlapping windows of tokens, each of which knows its characters in that text."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from framework.data.processors.base import Item
from framework.data.processors.text import IGNORED, Text, TextProcessor
from framework.data.processors.tokenizers import Pretrained
from framework.errors import SettingError
from framework.utils.imports import optional


class Token(NamedTuple):
    """`text[start:end]` has no white space at its ends, so it is empty for a token of nothing else."""

    id: int
    start: int
    end: int
    word: int  # The number of its word, as the tokenizer divides the text.


class WindowProcessor(TextProcessor):
    """Cuts a text into overlapping windows of tokens, so that a model reads all of it.

    Args:
        tokenizer: A tokenizer of transformers. By default it is the model's.
        max_length: The most tokens in a window. A model with fewer positions lowers it.
        overlap: The number of tokens that a window shares with the next. It is at most half of a window's text.
        buckets: The lengths to which a micro-batch is padded. `auto` suits the device, and `null` pads to the longest
            window.
    """

    def __init__(
        self,
        tokenizer: str | dict[str, Any] | None = None,
        max_length: Annotated[int, Field(ge=8)] = 512,
        overlap: NonNegativeInt = 128,
        buckets: Sequence[PositiveInt] | Literal["auto"] | None = "auto",
    ) -> None:
        super().__init__(tokenizer, max_length, buckets, padding="right")
        self.overlap = overlap

    def __call__(self, text: Text) -> dict[str, Any]:
        """Of a pair, the second text is cut, and each window begins with the first."""
        first, own = (None, text) if isinstance(text, str) else text
        return {"windows": self.cut(self.tokens(own), first)}

    def __repr__(self) -> str:
        """Rows that have passed a task's checks are checked again if this changes."""
        return f"WindowProcessor({self._tokenizer.saved['name']!r}, {self.max_length}, {self.overlap})"

    @cached_property
    def knows_words(self) -> bool:
        """Whether the tokenizer marks the tokens that continue a word, as WordPiece does with ##."""
        return bool(getattr(self._backend.model, "continuing_subword_prefix", None))

    def tokens(self, text: str) -> list[Token]:
        """Return the tokens of the whole text, without those that the tokenizer puts around it."""
        encoded = self._encoded(text, add_special_tokens=False)
        offsets, tokens = encoded.offsets, []
        limits = [*(start for start, _ in offsets[1:]), len(text)]
        for number, (start, end), word, limit in zip(encoded.ids, offsets, encoded.word_ids, limits, strict=False):
            # A tokenizer may drop an accent, or merge it into its letter. It still belongs to that letter.
            while start < end < limit and unicodedata.category(text[end]).startswith("M"):
                end += 1
            start = end - len(text[start:end].lstrip())
            tokens.append(Token(number, start, start + len(text[start:end].rstrip()), word))
        return tokens

    def cut(self, tokens: Sequence[Token], first: str | None = None) -> list[dict[str, Tensor]]:
        """Cut as a tokenizer does with `stride=overlap`. Even an empty text has one window.

        Beside the model's inputs, a window has these for each of its tokens. `token_numbers` gives its place in
        `tokens`, and `offsets` its characters; both are negative outside the text. `is_central` is true in just one
        of the windows that hold a token: that in which it lies farthest from a cut.
        """
        frame = self._encoded("a") if first is None else self._encoded(first, "a")
        places = [place for place, number in enumerate(frame.sequence_ids) if number == frame.n_sequences - 1]
        before, after = frame.ids[: places[0]], frame.ids[places[-1] + 1 :]
        if (room := self.max_length - len(before) - len(after)) < 1:
            raise ValueError(f"its first text leaves no room in a window of {self.max_length} tokens")
        overlap, windows = min(self.overlap, room // 2), []
        for start in range(0, max(len(tokens) - overlap, 1), room - overlap):
            own, margins = tokens[start : start + room], (len(before), len(after))
            numbers = range(start, start + len(own))
            lowest = start + overlap // 2 if start else 0
            highest = len(tokens) if numbers.stop == len(tokens) else numbers.stop - overlap + overlap // 2
            window = {
                "input_ids": [*before, *(token.id for token in own), *after],
                "token_numbers": _between(numbers, margins, IGNORED),
                "offsets": _between([(token.start, token.end) for token in own], margins, (IGNORED, IGNORED)),
                "is_central": _between([lowest <= number < highest for number in numbers], margins, False),
            }
            if not window["input_ids"]:  # A model cannot read nothing.
                window = {"input_ids": [self._tokenizer.pad_id], "token_numbers": [IGNORED], "is_central": [False]}
                window["offsets"] = [(IGNORED, IGNORED)]
            if first is not None and self._tokenizer.saved.get("has_types"):
                types = frame.type_ids
                window["token_type_ids"] = types[: places[0]] + [types[places[0]]] * len(own) + types[places[-1] + 1 :]
            windows.append({name: torch.tensor(values) for name, values in window.items()})
        return windows

    def collate(self, items: Sequence[Item]) -> dict[str, Tensor]:
        """Give each of the items' `windows` a row. `window_sample` has the number of each row's item.

        A task may add entries to a window. Those with a value for each token are padded with -100, or with False.
        """
        windows = [window for item in items for window in item["windows"]]
        batch = super().collate(windows)
        mask = batch["text_mask"]
        for name in (name for name in windows[0] if name not in batch):
            values = [window[name] for window in windows]
            if values[0].dim() == 0:
                batch[name] = torch.stack(values)
                continue
            filling = False if values[0].dtype == torch.bool else IGNORED
            batch[name] = values[0].new_full((*mask.shape, *values[0].shape[1:]), filling)
            batch[name][mask] = torch.cat(values)
        batch["window_sample"] = torch.tensor([number for number, item in enumerate(items) for _ in item["windows"]])
        return batch

    def configure(self, wanted: Mapping[str, Any]) -> None:
        # A window may fill all positions of a model that is known to use them from the first.
        super().configure({**wanted, "max_length": wanted["positions"]} if "positions" in wanted else wanted)
        if not self._pretrained:
            raise SettingError("dataset.text_processor.tokenizer", "is needed, since the model names none. Name one.")

    def export_arguments(self) -> dict[str, Any]:
        lengths = {"max_length": self.max_length, "overlap": self.overlap, "buckets": self.buckets}
        return {"tokenizer": self._tokenizer.saved} | lengths

    def _encoded(self, *texts: str, add_special_tokens: bool = True) -> Any:
        if not self._backend.encode_special_tokens:  # A user's "[SEP]" stays text. A pickled copy forgets this.
            self._backend.encode_special_tokens = True
        return self._backend.encode(*texts, add_special_tokens=add_special_tokens)

    @cached_property
    def _tokenizer(self) -> Pretrained:
        return Pretrained(self._pretrained or {})

    @cached_property
    def _backend(self) -> Any:
        backend = optional("tokenizers").Tokenizer.from_str(self._tokenizer.saved["definition"])
        backend.no_padding()
        backend.no_truncation()
        return backend


def _between(values: Sequence[Any], margins: tuple[int, int], filling: Any) -> list[Any]:
    return [*[filling] * margins[0], *values, *[filling] * margins[1]]
