"""A model's tokenizer, or its processor of texts and images, in a form that a saved model can hold."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.utils.imports import optional
from framework.utils.pretrained import fetching

CHARACTERS = "characters"
_FILE_NAME = re.compile(r"\w+\.(json|jinja)")


class TextFormat:
    """`source` is a name on the hub, a folder, a list of characters, or what `files` held."""

    def __init__(
        self,
        source: str | Sequence[str] | Mapping[str, str],
        with_images: bool = False,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._source, self._with_images, self._image_options = source, with_images, dict(image_options or {})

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
            for name in filter(_FILE_NAME.fullmatch, self._source):
                Path(folder, name).write_text(self._source[name], encoding="utf-8")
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
            kept = sorted(path for path in Path(folder).iterdir() if _FILE_NAME.fullmatch(path.name))
            return {path.name: path.read_text(encoding="utf-8") for path in kept}

    def copy_of_backend(self) -> Any:
        """The library changes its own one's padding and truncation at each call."""
        backend = optional("tokenizers").Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        return backend

    def _load(self, name: str, shown: str) -> Any:
        with fetching(shown) as transformers:
            kind = transformers.AutoProcessor if self._with_images else transformers.AutoTokenizer
            loaded = kind.from_pretrained(name, trust_remote_code=False)
            if self._with_images and not hasattr(loaded, "image_processor"):
                raise OSError("it reads no images. To give it some, add model/image_encoder=timm")
            tokenizer = loaded.tokenizer if self._with_images else loaded
            if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
                raise OSError("it has no tokenizer that the tokenizers library can run")
        for option in self._image_options:
            if not hasattr(loaded.image_processor, option):
                raise ValueError(
                    f"image_options.{option}: {type(loaded.image_processor).__name__} has no such setting."
                )
        if self._image_options:
            settings = loaded.image_processor.to_dict() | self._image_options
            loaded.image_processor = type(loaded.image_processor).from_dict(settings)
        return loaded


def _of_characters(characters: Sequence[str]) -> Any:
    tokenizers = optional("tokenizers")
    numbers = {name: number for number, name in enumerate(["<|end|>", "<|unknown|>", *characters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], unk_token="<|unknown|>"))
    backend.decoder = tokenizers.decoders.Fuse()
    special = {"eos_token": "<|end|>", "pad_token": "<|end|>", "unk_token": "<|unknown|>"}
    return optional("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, **special)
