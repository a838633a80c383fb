"""State that is no tensor, as from `get_extra_state`, in a file that can be read without unpickling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from torch import Tensor

from framework.utils.console import log

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def extras_of(weights: Path) -> Path:
    return weights.with_suffix(".extra.safetensors")


def pack(entries: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.clone().contiguous()
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [encode(item) for item in value]}
        if value is None or isinstance(value, str | int | float | np.generic):
            return value.item() if isinstance(value, np.generic) else value
        raise TypeError(type(value).__name__)

    encoded = {}
    for name, value in entries.items():
        try:
            encoded[name] = encode(value)
        except TypeError as error:
            log.warning(f"model/ lacks {name}, since a {error} cannot be saved without pickle. Checkpoints have it.")
    return tensors, {"entries": json.dumps(encoded)}


def read_extras(weights: Path) -> dict[str, Any]:
    if not extras_of(weights).exists():
        return {}
    file = safetensors.safe_open(extras_of(weights), "pt")

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            return file.get_tensor(content)
        if kind == "dict":
            return {decode(key): decode(item) for key, item in content}
        return _SEQUENCES[kind](map(decode, content))

    return {name: decode(value) for name, value in json.loads(file.metadata()["entries"]).items()}
