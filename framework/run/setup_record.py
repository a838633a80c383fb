"""What `lockstep diff` needs to know of a start, and only a worker that has built the model can tell."""

import os
import platform
from typing import Any

import torch
from torch import nn

from framework.models.pretrained.sources import record_of, source_of
from framework.run_folder.fingerprint import checksum


def describe_setup(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Describe the hardware and the pretrained weights, before a backend replaces the model's parameters."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif device.type == "cpu":  # Its vector instructions decide which kernels run, and so how sums round.
        hardware = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    else:
        hardware = device.type
    sources = {source for source in map(source_of, model.parameters()) if source and source.library}
    weights = {
        own.name: checksum(own.name) if os.path.isdir(own.name) else record_of(own)["revision"] for own in sources
    }
    return {"hardware": hardware, "threads": torch.get_num_threads(), "pretrained": weights}
