"""Texts to token numbers, padded to the longest, or to a few lengths so that a CUDA graph serves many batches."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from framework.data.processors.base import Item
from framework.data.processors.tokenizers import Pretrained, Words, choose_words
from framework.errors import DataError

IGNORED = -100
_FOR_ANY_DEVICE = (16, 32, 64)  # A run settles `auto` by its device, but only for the processors in its config.
_USUAL_LENGTH = 128  # What a max_length of null means, in every release.
_LENGTH_OF_PAIRS = 512  # Where neither the model nor its tokenizer has a limit.

Text = str | Sequence[str]  # One text, or a pair.


class TextProcessor:
    """Turns a text, or a pair of texts, into token ids.

    Args:
        tokenizer: A tokenizer of transformers. By default it is the model's or, if it has none, texts are split into
            words.
        max_length: The most tokens of a text. The default is 128, and for pairs as many as a pretrained model takes.
        buckets: The lengths to which a micro-batch is padded. `auto` suits the device, and `null` pads to the longest
            text.
        min_count: How often a word must occur in the training split to enter the vocabulary.
        max_words: The most words in the vocabulary.
        words: The vocabulary of a trained run. Lockstep fills it in.
        mask_probability: The share of tokens that is hidden for a masked language model, in the way of BERT.
        padding: The side on which texts are padded, or `full` to pad each to `max_length`. By default it is the
            model's.
        pairs: Whether it takes two texts at once. The dataset fills it in.
    """

    def __init__(
        self,
        tokenizer: str | dict[str, Any] | None = None,
        max_length: Annotated[int, Field(ge=3)] | None = None,
        buckets: Sequence[PositiveInt] | Literal["auto"] | None = "auto",
        min_count: PositiveInt = 1,
        max_words: PositiveInt = 30_000,
        words: list[str] | None = None,
        mask_probability: Annotated[float, Field(ge=0, le=1)] = 0.0,
        padding: Literal["right", "left", "full"] | None = None,
        pairs: bool = False,
    ) -> None:
        self.padding = padding
        self._pretrained, self._words, self._max_length = tokenizer, words, max_length or _USUAL_LENGTH
        self.pairs, self.has_chosen_length = pairs, max_length is not None
        self._chosen_length = max_length
        self._positions: int | None = None
        self._buckets = _FOR_ANY_DEVICE if isinstance(buckets, str) else buckets
        self._min_count, self._max_words, self.mask_probability = min_count, max_words, mask_probability

    def configure(self, wanted: Mapping[str, Any]) -> None:
        """Take what the config leaves open from what the model was trained with: its `tokenizer` or its `words`."""
        if self.lacks_words:
            self._pretrained = wanted.get("tokenizer")
            self._words = None if self._pretrained else wanted.get("words")
        if (most := wanted.get("max_length", self._max_length)) < self._max_length:
            self._max_length = most
        self._positions = wanted.get("positions", wanted.get("max_length"))
        if self.padding is None and (padding := wanted.get("padding")):
            self.padding = padding
            if padding == "full":  # The model reads its last position, whatever the config's length.
                self._max_length, self._buckets = most, []

    def take_pairs(self) -> None:
        """Read pairs from now on, and cut them where transformers would, unless the config has set a length."""
        self.pairs = True
        if isinstance(self._tokenizer, Pretrained) and self.padding != "full":
            length = self._chosen_length or self._tokenizer.saved.get("max_length")
            self._max_length = min(filter(None, (length, self._positions)), default=_LENGTH_OF_PAIRS)

    @property
    def lacks_words(self) -> bool:
        return self._pretrained is None and self._words is None

    def learn(self, counts: Mapping[str, int]) -> None:
        self._words = choose_words(counts, self._min_count, self._max_words)

    def fetch(self) -> None:
        """Download the tokenizer, if it is a pretrained one."""
        if self._pretrained:
            _ = self._tokenizer

    @property
    def max_length(self) -> int:
        return self._max_length

    def __call__(self, text: Text) -> dict[str, Any]:
        ids, types = self._encode(text, self._max_length)
        item: dict[str, Any] = {"text": text} if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}
        if types is not None:
            item["token_type_ids"] = torch.tensor(types)
        return item | (self._masked(torch.tensor(ids)) if self.mask_probability else {"input_ids": torch.tensor(ids)})

    def _encode(self, text: Text, max_length: int) -> tuple[list[int], list[int] | None]:
        texts = list(text) if self.pairs and isinstance(text, tuple) else [text]
        if odd := [own for own in texts if not isinstance(own, str)]:
            raise DataError(f"A text must be a string, not {odd[0]!r:.40}. For none, give an empty one.")
        if self.pairs and len(texts) != 2:
            raise DataError("This model reads pairs of texts, and a sample has one.")
        if self.pairs:
            return self._tokenizer.encode_pair(text[0], text[1], max_length)
        return self._tokenizer.encode(str(text), max_length), None

    def length(self, text: Text) -> int:
        return len(self._encode(text, self._max_length)[0])

    def width(self, longest: int) -> int:
        """What a micro-batch is padded to."""
        longest = self._max_length if self.padding == "full" else longest
        return next(length for length in self.buckets or [longest] if length >= longest)

    @property
    def buckets(self) -> list[int] | None:
        if self._buckets is None:
            return None
        return sorted({*(length for length in self._buckets if length < self._max_length), self._max_length})

    def cuts(self, text: Text) -> bool:
        return len(self._encode(text, self._max_length + 1)[0]) > self._max_length

    def collate(self, items: Sequence[Item]) -> dict[str, Tensor]:
        if "input_ids" not in items[0]:
            return {}
        lengths = torch.tensor([len(item["input_ids"]) for item in items])
        mask = torch.arange(self.width(int(lengths.max()))) < lengths[:, None]
        mask = mask.flip(1) if self.padding == "left" else mask

        def padded(name: str, filling: int) -> Tensor:
            return torch.full(mask.shape, filling).masked_scatter_(mask, torch.cat([item[name] for item in items]))

        batch = {"input_ids": padded("input_ids", self._tokenizer.pad_id), "text_mask": mask}
        if "token_type_ids" in items[0]:
            batch["token_type_ids"] = padded("token_type_ids", 0)
        if "word_targets" in items[0]:
            targets = padded("word_targets", IGNORED)
            batch |= {"word_targets": targets, "masked": targets != IGNORED}
        return batch

    def info(self) -> dict[str, Any]:
        words = {} if self._pretrained else {"words": self._words}
        return {"vocab_size": self._tokenizer.size, "pad_id": self._tokenizer.pad_id} | words

    def export_arguments(self) -> dict[str, Any]:
        """Give the whole tokenizer in place of its name, so that a saved model needs no download."""
        tokenizer = self._tokenizer.saved if isinstance(self._tokenizer, Pretrained) else None
        lengths = {"max_length": self._max_length, "buckets": self.buckets, "padding": self.padding}
        return {"tokenizer": tokenizer, "words": self._words, "mask_probability": 0.0, "pairs": self.pairs} | lengths

    @cached_property
    def _tokenizer(self) -> Pretrained | Words:
        if self.lacks_words:
            raise ValueError("a TextProcessor of your own dataset needs a tokenizer, or words.")
        tokenizer = Pretrained(self._pretrained) if self._pretrained else Words(self._words or [])
        if self.mask_probability and tokenizer.mask_id is None:
            raise ValueError(f"mask_probability: the tokenizer {self._pretrained!s:.60} has no mask token.")
        return tokenizer

    def _masked(self, numbers: Tensor) -> dict[str, Tensor]:
        """Of the chosen tokens, 80% are hidden, 10% become a random one, and 10% stay."""
        tokenizer = self._tokenizer
        choice, treatment = torch.rand(2, len(numbers))
        chosen = (choice < self.mask_probability) & ~torch.isin(numbers, torch.tensor(tokenizer.special_ids))
        inputs = torch.where(chosen & (treatment < 0.9), torch.randint(tokenizer.size, numbers.shape), numbers)
        inputs = inputs.masked_fill(chosen & (treatment < 0.8), tokenizer.mask_id or 0)
        return {"input_ids": inputs, "word_targets": numbers.masked_fill(~chosen, IGNORED)}
