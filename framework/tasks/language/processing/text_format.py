"""A model's tokenizer, or its processor of texts and images, in a form that a saved model can hold."""

import base64
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.errors import ConfigError
from framework.utils.imports import optional
from framework.utils.pretrained import fetching

CHARACTERS = "characters"
_TEXT_FILE = re.compile(r"(additional_chat_templates/)?\w+\.(json|jinja)")
_PIECES_FILE = re.compile(r"\w+(\.bpe)?\.(spm|model)")  # SentencePiece's, which is held in base64.
_NAMING_LANGUAGES = "Name them by its codes in dataset.source_language and dataset.target_language"


class TextFormat:
    """`source` is a name on the hub, a folder, a list of characters, or what `files` held.

    `languages` holds `src_lang` and `tgt_lang`, for the tokenizer of a model that translates between many.
    """

    def __init__(
        self,
        source: str | Sequence[str] | Mapping[str, str],
        with_images: bool = False,
        image_options: Mapping[str, Any] | None = None,
        languages: Mapping[str, str] | None = None,
    ) -> None:
        self._languages = dict(languages or {})
        self._source, self._with_images, self._image_options = source, with_images, dict(image_options or {})

    @classmethod
    def of(cls, tokenizer: Any) -> "TextFormat":
        """Hold a tokenizer that is loaded already."""
        held = cls("")
        held.processor = tokenizer
        return held

    def __reduce__(self) -> tuple[Any, ...]:
        return TextFormat, (self.files, self._with_images)

    @cached_property
    def processor(self) -> Any:
        """Without images, this is the tokenizer."""
        if isinstance(self._source, str):
            return self._load(self._source, self._source)
        if not isinstance(self._source, Mapping):
            return _of_characters(self._source)
        with tempfile.TemporaryDirectory() as folder:
            for name in filter(_TEXT_FILE.fullmatch, self._source):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(self._source[name], encoding="utf-8")
            for name in filter(_PIECES_FILE.fullmatch, self._source):
                Path(folder, name).write_bytes(base64.b64decode(self._source[name]))
            return self._load(folder, "the saved tokenizer")

    @cached_property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer if self._with_images else self.processor

    @cached_property
    def files(self) -> dict[str, str]:
        if isinstance(self._source, Mapping):
            return dict(self._source)
        with tempfile.TemporaryDirectory() as folder:
            self.processor.save_pretrained(folder)
            paths = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*"))}
            files = {name: paths[name].read_text(encoding="utf-8") for name in filter(_TEXT_FILE.fullmatch, paths)}
            for name in filter(_PIECES_FILE.fullmatch, () if self._has_backend else paths):
                files[name] = base64.b64encode(paths[name].read_bytes()).decode()
            return files

    def language_tokens(self) -> dict[str, int]:
        """The setting of `generate` that makes a translator between many languages write in the target language."""
        if not getattr(self.tokenizer, "tgt_lang", None):
            return {}
        first, *rest = self.tokenizer(text_target="").input_ids
        if first != self.tokenizer.eos_token_id:
            return {"forced_bos_token_id": first}
        return {"decoder_start_token_id": rest[-1]} if rest else {}

    def check_languages(self) -> None:
        """A translation tokenizer takes English for an unnamed language, and the unknown token for a wrong code."""
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "tgt_lang"):
            if self._languages:
                raise ValueError(
                    f"{type(tokenizer).__name__} takes no languages. Set source_language and target_language to null."
                )
            return
        if not tokenizer.tgt_lang or len(self._languages) == 1:
            raise ValueError(f"the model translates between many languages. {_NAMING_LANGUAGES}.")
        codes = [tokenizer.src_lang, tokenizer.tgt_lang]
        known = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
        if unknown := [code for code in codes if code not in known and f"__{code}__" not in known]:
            raise ValueError(f"the tokenizer has no language '{unknown[0]}'. {_NAMING_LANGUAGES}.")

    @property
    def _has_backend(self) -> bool:
        """Marian's tokenizer, and a few others, run in Python."""
        return hasattr(self.tokenizer, "backend_tokenizer")

    def copy_of_backend(self) -> Any:
        """The library changes its own one's padding and truncation at each call."""
        if not self._has_backend:
            raise ConfigError(
                f"{type(self.tokenizer).__name__} runs in Python, and only model=seq2seq can use such a tokenizer. "
                "Name one that has a tokenizer.json in dataset.tokenizer."
            )
        backend = optional("tokenizers").Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        return backend

    def _load(self, name: str, shown: str) -> Any:
        with fetching(shown) as transformers:
            kind = transformers.AutoProcessor if self._with_images else transformers.AutoTokenizer
            try:
                loaded = kind.from_pretrained(name, trust_remote_code=False, **self._languages)
            except KeyError as error:
                if error.args[0] not in self._languages.values():
                    raise
                raise OSError(f"it has no language {error}. {_NAMING_LANGUAGES}") from None
            if self._with_images and not hasattr(loaded, "image_processor"):
                raise OSError("it reads no images. To give it some, add model/image_encoder=timm")
            tokenizer = loaded.tokenizer if self._with_images else loaded
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise OSError("it has no tokenizer")
        for option in self._image_options:
            if not hasattr(loaded.image_processor, option):
                raise ValueError(
                    f"image_options.{option}: {type(loaded.image_processor).__name__} has no such setting."
                )
        if self._image_options:
            settings = loaded.image_processor.to_dict() | self._image_options
            loaded.image_processor = type(loaded.image_processor).from_dict(settings)
        return loaded


def checkpoint_stops(name: str) -> list[int]:
    """The tokens at which a pretrained model stops generating, as `generate` finds them."""
    with fetching(name) as transformers:
        try:
            config = transformers.GenerationConfig.from_pretrained(name)
        except OSError:  # It has no generation_config.json.
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    stops = getattr(config, "eos_token_id", None)
    return [] if stops is None else list(stops) if isinstance(stops, list) else [stops]


def _of_characters(characters: Sequence[str]) -> Any:
    tokenizers = optional("tokenizers")
    numbers = {name: number for number, name in enumerate(["<|end|>", "<|unknown|>", *characters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], unk_token="<|unknown|>"))
    backend.decoder = tokenizers.decoders.Fuse()
    special = {"eos_token": "<|end|>", "pad_token": "<|end|>", "unk_token": "<|unknown|>"}
    return optional("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, **special)
