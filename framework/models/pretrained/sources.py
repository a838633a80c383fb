"""Which parameters came from a pretrained checkpoint, and from which."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from framework.utils.imports import optional


class Source(NamedTuple):
    library: Literal["transformers", "timm"] | None  # None where the hub's cache could not give the weights again.
    name: str  # On the hub, or a folder.


_SOURCES = WeakIdKeyDictionary()


def note_source(parameters: Iterable[Tensor], source: Source | None) -> None:
    """Without a source, this notes that Lockstep built the parameters and that they start at random."""
    _SOURCES.update((parameter, source) for parameter in parameters)


def is_noted(parameter: Tensor) -> bool:
    return parameter in _SOURCES


def source_of(parameter: Tensor) -> Source | None:
    source: Source | None = _SOURCES.get(parameter)
    return source


def record_of(source: Source) -> dict[str, str | None]:
    """What finds the same weights again."""
    if os.path.isdir(source.name):
        return {"library": source.library, "name": os.path.abspath(source.name), "revision": None}
    folder = cached_folder(source.name, None)
    return {"library": source.library, "name": source.name, "revision": folder.name if folder else None}


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Find a model of the hub in the local cache, with no request."""
    for file in (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ):
        with suppress(ValueError):  # It is no name that the hub could have.
            if isinstance(
                found := optional("huggingface_hub").try_to_load_from_cache(name, file, revision=revision), str
            ):
                return Path(found).parent
    return None
