"""Importing what is slow to import, or may be missing."""

import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.errors import ConfigError

_INSTALLERS = {
    "horovod": "tools/install-horovod PYTHON, in a clone of Lockstep. pip alone cannot build it for today's torch.",
    "torch_xla": "pip install torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0",
    "deepspeed": "pip install 'deepspeed>=0.20.3,<0.21'",
    **dict.fromkeys(("soundfile", "soxr"), "pip install soundfile soxr"),
    **dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "pip install onnx onnxscript onnxruntime 'torch>=2.11'"),
    **dict.fromkeys(("fastapi", "uvicorn", "python_multipart"), "pip install fastapi uvicorn python-multipart"),
    "python_calamine": "pip install python-calamine",
    "easy_vqa": "pip install easy-vqa",
}


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Imports make a million objects that live for good. Spare the collector looking at them, now and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_training_libraries() -> None:
    """Do now what the first optimizer and the first checkpoint would."""
    import torch
    import torch.distributed.checkpoint

    torch.optim.SGD([torch.zeros(1)])


def import_path() -> str:
    """Return the PYTHONPATH for a process that is to import what this one does."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)


def require(library: str) -> None:
    """Say how to install a library that only some components need, if it is missing. It is not imported."""
    if importlib.util.find_spec(library) is None:
        raise ConfigError(f"{library} is not installed. Run: {_INSTALLERS.get(library, f'pip install {library}')}")


def optional(module: str) -> Any:
    require(module.partition(".")[0])
    return importlib.import_module(module)
