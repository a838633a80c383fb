"""Writing a run's `model/`.

Its safetensors file is written from a checkpoint a part at a time, since the library needs all tensors in memory.
"""

import itertools
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from framework.checkpoint.extra_state import extras_of, pack
from framework.checkpoint.format import SavedState, dtype_of, shape_of
from framework.checkpoint.weights import LOSS_WEIGHTS, below
from framework.utils.files import FORMAT_VERSION, MODEL_FILE, RunFolder, replacing, scratch_beside, write_text

BYTES_AT_ONCE = 64 * 2**20


def export_model(checkpoint: Path, folder: RunFolder, description: Mapping[str, Any]) -> None:
    """Write `model/` from a checkpoint. One rank does it alone, so no backend has to gather anything."""
    saved = SavedState(checkpoint, trusted=True)
    for part, path in (("losses", folder.model / LOSS_WEIGHTS), ("model", folder.weights)):
        entries = below(saved.metadata["evaluated"], part)
        tensors = {name: value for name, value in entries.items() if shape_of(value) is not None}
        if extras := {name: value for name, value in entries.items() if name not in tensors}:
            inner, metadata = pack(saved.read(extras, lambda _: None))
            save_tensors(inner, extras_of(path), metadata)
        if sum(map(size_of, tensors.values())) > BYTES_AT_ONCE:
            stream_tensors(saved, tensors, path)
        elif tensors or part == "model":
            whole = saved.read(tensors, lambda _: None)
            save_tensors({name: value.to_dense().contiguous() for name, value in whole.items()}, path)
    update = saved.metadata["progress"]["update"]
    content = {"format_version": FORMAT_VERSION, "update": update, **description}
    write_text(folder.model / MODEL_FILE, json.dumps(content, indent=2) + "\n")  # An argument may be infinite.


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # safetensors writes through a temporary file of its own, which a kill would leave behind.
    with replacing(path) as partial, scratch_beside(path) as scratch:
        partial.touch()
        safetensors.torch.save_file(tensors, scratch / path.name, metadata={"format": "pt", **(metadata or {})})
        shutil.copymode(partial, scratch / path.name)  # safetensors would make it private, whatever the umask.
        (scratch / path.name).replace(partial)


def size_of(entry: Any) -> int:
    """Return the bytes of the tensor that an entry of a checkpoint's metadata stands for."""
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
