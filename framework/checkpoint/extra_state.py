"""State that is no tensor, as from `get_extra_state`, in a file that can be read without unpickling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def extras_of(weights: Path) -> Path:
    return weights.with_suffix(".extra.safetensors")


def unsavable_type(value: Any) -> str | None:
    """The name of a type in it that `pack` cannot hold, if there is one."""
    if isinstance(value, Mapping):
        return unsavable_type([*value, *value.values()])
    if type(value) in _SEQUENCES.values():
        return next(filter(None, map(unsavable_type, value)), None)
    if isinstance(value, np.ndarray):
        return None if value.dtype.kind in "biuf" else f"NumPy array of {value.dtype}"
    return None if value is None or isinstance(value, Tensor | str | int | float | np.generic) else type(value).__name__


def pack(entries: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file. A run has refused an `unsavable_type` before it saves."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.clone().contiguous()
            return {"tensor": name}
        if isinstance(value, np.ndarray):
            return {"array": encode(torch.from_numpy(value.copy()))}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [encode(item) for item in value]}
        if value is None or isinstance(value, str | int | float | np.generic):
            return value.item() if isinstance(value, np.generic) else value
        raise TypeError(type(value).__name__)

    encoded = {name: encode(value) for name, value in entries.items()}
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
        if kind == "array":
            return decode(content).numpy()
        if kind == "dict":
            return {decode(key): decode(item) for key, item in content}
        return _SEQUENCES[kind](map(decode, content))

    return {name: decode(value) for name, value in json.loads(file.metadata()["entries"]).items()}
