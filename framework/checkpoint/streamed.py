"""A safetensors file, written from a checkpoint a part at a time. The library needs all tensors in memory at once."""

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from framework.checkpoint.format import SavedState, dtype_of, shape_of
from framework.utils.files import replacing

BYTES_AT_ONCE = 64 * 2**20


def size_of(entry: Any) -> int:
    """Of a tensor of a checkpoint's metadata, in bytes."""
    return math.prod(shape_of(entry) or ()) * dtype_of(entry).itemsize


def stream_tensors(saved: SavedState, entries: Mapping[str, Any], path: Path) -> None:
    names = sorted(entries, key=lambda name: -dtype_of(entries[name]).itemsize)  # So each starts on its boundary.
    bounds = [0, *itertools.accumulate(size_of(entries[name]) for name in names)]
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, offsets in zip(names, itertools.pairwise(bounds), strict=True):
        kind = _name_of(dtype_of(entries[name]))
        header[name] = {"dtype": kind, "shape": shape_of(entries[name]), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, part in itertools.groupby(zip(names, bounds, strict=False), lambda item: item[1] // BYTES_AT_ONCE):
            for tensor in saved.read([entries[name] for name, _ in part], lambda _: None):
                file.write(tensor.to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)


def _name_of(dtype: torch.dtype) -> str:
    ((_, about),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return str(about["dtype"])
