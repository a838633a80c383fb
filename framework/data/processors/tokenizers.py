"""Two ways from a text to numbers: a vocabulary of words, and any transformers tokenizer."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from framework.utils.imports import optional
from framework.utils.pretrained import fetching

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Python's \w leaves out combining marks, which are part of a word in Hindi, Thai, Arabic and others.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code)).startswith("M"))
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]+|[{_MARKS}])+|\S")
_NO_LIMIT = 10**9  # A tokenizer without one gives a far larger number.


def split_words(text: str) -> list[str]:
    """Words and punctuation marks, in lower case."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def _start_of(text: str, tokens: int) -> str:
    """More than enough for that many tokens, so that a book costs no more to read than its first pages."""
    return text[: max(2**16, 256 * tokens)]


def choose_words(counts: Mapping[str, int], min_count: int, most: int) -> list[str]:
    frequent = sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))
    return sorted(frequent[:most])


class Words:
    """Every text begins with a start token, so none is empty, and a transformer has a place to sum it up."""

    special_ids = (0, 1, 2, 3)
    pad_id, unknown_id, start_id = special_ids[:3]
    mask_id: int | None = special_ids[3]

    def __init__(self, words: Sequence[str]) -> None:
        self.word_ids = {word: number for number, word in enumerate(words, len(self.special_ids))}
        self.size = len(self.special_ids) + len(words)

    def encode(self, text: str, max_length: int) -> list[int]:
        words = split_words(_start_of(text, max_length))[: max_length - 1]
        return [self.start_id, *(self.word_ids.get(word, self.unknown_id) for word in words)]

    def encode_pair(self, first: str, second: str, max_length: int) -> tuple[list[int], None]:
        """The second text begins with a start token too. The longer one is cut first."""
        own, other = self.encode(first, max_length), self.encode(second, max_length)
        own = own[: max(max_length - len(other), max_length // 2)]
        return own + other[: max_length - len(own)], None


def describe_words(words: Sequence[str]) -> dict[str, Any]:
    """Return all that another program needs to encode a text as `Words` does."""
    ids = {"pad_id": Words.pad_id, "unknown_id": Words.unknown_id, "start_id": Words.start_id}
    return ids | {"word_pattern": _WORD.pattern, "word_ids": Words(words).word_ids}


class Pretrained:
    """A tokenizer of transformers, from a name on the hub, a folder, or what `saved` held."""

    def __init__(self, source: str | Mapping[str, Any]) -> None:
        self.saved = _fetch(source) if isinstance(source, str) else dict(source)
        self._backend = optional("tokenizers").Tokenizer.from_str(self.saved["definition"])
        self._backend.no_padding()
        self.size: int = self._backend.get_vocab_size()
        self.pad_id: int = self.saved["pad_id"]
        self.mask_id: int | None = self.saved["mask_id"]
        self.special_ids: Sequence[int] = self.saved["special_ids"]
        self._cut: tuple[int, str] | None = None

    def encode(self, text: str, max_length: int) -> list[int]:
        return self._encoded(max_length, text).ids or [self.pad_id]

    def encode_pair(self, first: str, second: str, max_length: int) -> tuple[list[int], list[int] | None]:
        """The tokens and, for a model such as BERT, which of the two texts each belongs to."""
        encoded = self._encoded(max_length, first, second)
        return encoded.ids or [self.pad_id], (encoded.type_ids or [0]) if self.saved.get("has_types") else None

    def _encoded(self, max_length: int, *texts: str) -> Any:
        side = self.saved.get("pair_cut", "right") if len(texts) == 2 else "right"
        if (max_length, side) != self._cut:
            self._cut = max_length, side
            self._backend.enable_truncation(max_length, direction=side)  # It keeps room for the tokens that end a text.
        return self._backend.encode(*(text if side == "left" else _start_of(text, max_length) for text in texts))


def _fetch(name: str) -> dict[str, Any]:
    with fetching(name) as transformers:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except ImportError:
            tokenizer = None
        if not hasattr(tokenizer, "backend_tokenizer"):  # Its class runs in Python, as SigLIP's does.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
        # Given a folder with a config and no vocabulary, the library makes a tokenizer that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("it has no tokenizer that the tokenizers library can run")
    pad_id = next((number for number in (tokenizer.pad_token_id, tokenizer.eos_token_id) if number is not None), 0)
    special = {"pad_id": pad_id, "mask_id": tokenizer.mask_token_id, "special_ids": sorted(tokenizer.all_special_ids)}
    special["has_types"] = "token_type_ids" in tokenizer.model_input_names
    special["special_tokens"] = tokenizer.special_tokens_map
    special["pair_cut"] = tokenizer.truncation_side
    special["max_length"] = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None
    return {"name": name, "definition": tokenizer.backend_tokenizer.to_str()} | special
