"""Writing a run's `model/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from framework.files import FORMAT_VERSION, RunFolder, replacing, write_json
from framework.training.saved_state import SavedState
from framework.training.weights import LOSS_WEIGHTS, below, extras_of


def export_model(checkpoint: Path, folder: RunFolder, description: Mapping[str, Any]) -> None:
    """Write `model/` from a checkpoint. One rank does it alone, so no backend has to gather anything."""
    saved = SavedState(checkpoint)
    state = saved.read(saved.skeleton["evaluated"], lambda _: None)
    for part, path in (("losses", folder.model / LOSS_WEIGHTS), ("model", folder.weights)):
        entries = below(state, part)
        tensors = {name: value for name, value in entries.items() if torch.is_tensor(value)}
        if extras := {name: value for name, value in entries.items() if name not in tensors}:
            with replacing(extras_of(path)) as partial:
                torch.save(extras, partial)
        if tensors or part == "model":
            save_tensors(tensors, path)
    update = saved.skeleton["progress"]["update"]
    write_json(folder.model / "model.json", {"format_version": FORMAT_VERSION, "update": update, **description})


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(mode)  # safetensors would make it private, whatever the umask.
