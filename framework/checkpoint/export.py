"""Writing a run's `model/`."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from framework.checkpoint import streamed
from framework.checkpoint.extra_state import extras_of, pack
from framework.checkpoint.format import SavedState, shape_of
from framework.checkpoint.weights import LOSS_WEIGHTS, below
from framework.utils.files import FORMAT_VERSION, MODEL_FILE, RunFolder, replacing, scratch_beside, write_text


def export_model(checkpoint: Path, folder: RunFolder, description: Mapping[str, Any]) -> None:
    """Write `model/` from a checkpoint. One rank does it alone, so no backend has to gather anything."""
    saved = SavedState(checkpoint, trusted=True)
    for part, path in (("losses", folder.model / LOSS_WEIGHTS), ("model", folder.weights)):
        entries = below(saved.metadata["evaluated"], part)
        tensors = {name: value for name, value in entries.items() if shape_of(value) is not None}
        if extras := {name: value for name, value in entries.items() if name not in tensors}:
            inner, metadata = pack(saved.read(extras, lambda _: None))
            save_tensors(inner, extras_of(path), metadata)
        if sum(map(streamed.size_of, tensors.values())) > streamed.BYTES_AT_ONCE:
            streamed.stream_tensors(saved, tensors, path)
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
