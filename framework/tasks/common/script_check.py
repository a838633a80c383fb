"""Comparing what a graph's `example.py` prints for raw input with what `predict` gives for it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from framework.errors import ConfigError
from framework.inference.export.examples import example_samples
from framework.inference.model import TrainedModel

_TOLERANCE = 1e-3  # A share of the outputs' size.
_WITH_IMAGES = 5e-2  # Pillow and torchvision resize to within a grey level of each other.
_REMEDY = "Ship the run's model/ instead, and use load_model or lockstep serve."


def check_script(
    model: TrainedModel, arguments_of: Callable[[Mapping[str, Any]], list[str]], outputs: list[str], folder: Path
) -> None:
    """`arguments_of` turns a sample into the script's command line."""
    sample = dict(example_samples(model.task, 1, 9)[0])
    has_image, has_video = isinstance(sample.get("image"), Image), isinstance(sample.get("video"), bytes)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name, value in sample.items() if isinstance(value, Image)]:
            sample[name].save(path := str(Path(scratch, f"{name}.png")))
            sample[name] = path
        if has_video:
            Path(path := str(Path(scratch, "video.mp4"))).write_bytes(sample["video"])
            sample["video"] = path
        (expected,) = model.predict_batch([sample])
        found = printed_by_script(folder, arguments_of(sample))
    deviation = max(model.info.get("target_std") or [1])
    for name in outputs:
        ours, theirs = (torch.tensor(row[name], dtype=torch.float64) for row in (expected, found))
        if ours.dim() > 1:  # A row for each token, of which `predict` has more where it pads.
            ours = ours[: len(theirs)]
        is_alike, size = ours.numel() == theirs.numel(), ours.abs().max().clamp(min=deviation)
        gap = float((ours - theirs.view_as(ours)).abs().max() / size) if is_alike else float("inf")
        if not gap <= (_WITH_IMAGES if has_image or has_video else _TOLERANCE):
            raise ConfigError(
                f"From raw input, the export's {name} differ from those of `predict` by {gap:.2g} of their size.\n"
                f"{_REMEDY}"
            )


def printed_by_script(folder: Path, arguments: list[str]) -> Mapping[str, Any]:
    command = [sys.executable, "-B", str(folder / "example.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"The export's example.py fails on a generated sample: {cause:.300}\n{_REMEDY}")
    row: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return row
