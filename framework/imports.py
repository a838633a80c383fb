"""Importing what is slow to import, or may be missing."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.errors import ConfigError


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


def optional(module: str, extra: str) -> Any:
    """Import a library that only some components need."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ConfigError(f"{error.name} is not installed. Run: pip install 'lockstep-train[{extra}]'") from None
