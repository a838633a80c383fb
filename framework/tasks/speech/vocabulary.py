"""The characters of a CTC model: its own, those that the training transcripts add, and how a text is spelt in them."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.errors import SettingError
from framework.tasks.speech.metrics import without_punctuation
from framework.utils.imports import optional
from framework.utils.pretrained import fetching

_MARKS = ("<pad>", "<unk>", "|")  # The first is CTC's blank, and the last stands between words.


def checkpoint_tokenizer(name: str) -> Any:
    """Return None for a folder that has no vocabulary."""
    if Path(name).is_dir() and not Path(name, "vocab.json").exists():
        return None
    with fetching(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        raise SettingError("model.name", f"{name} has a {type(tokenizer).__name__}. Name a model of characters.")
    return tokenizer


def new_tokenizer(characters: Sequence[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        tokens = dict.fromkeys([*_MARKS, *characters])
        (path := Path(folder, "vocab.json")).write_text(json.dumps({own: n for n, own in enumerate(tokens)}))
        return optional("transformers").Wav2Vec2CTCTokenizer(str(path), bos_token=None, eos_token=None)


class Speller:
    """Writes a text in a vocabulary's letter case, and without the punctuation that the vocabulary lacks."""

    def __init__(self, tokenizer: Any) -> None:
        self.ids: dict[str, int] = {own: number for own, number in tokenizer.get_vocab().items() if len(own) == 1}
        self._space, letters = tokenizer.word_delimiter_token, "".join(self.ids)
        self._in_case = str.lower if letters == letters.lower() else str.upper if letters == letters.upper() else str

    def __call__(self, text: str) -> str:
        return str(self._in_case(without_punctuation(text, self.ids))).replace(" ", self._space)
