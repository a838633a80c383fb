"""Making torch's import cheaper, in the processes that are ours."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
