"""A split that fits in memory, and is read a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from framework.errors import DataError
from framework.utils.devices import CPU, move, send
from framework.utils.seeding import Draws

Transform = Callable[[dict[str, Any], Draws], dict[str, Any]]


class InMemory(Dataset[dict[str, Any]]):
    """Holds a split that fits in memory, and is read a batch at a time. On a GPU with room for it, it lives there.

    Args:
        columns: Tensors, arrays or lists of equal length, by name.
        transform: A function `transform(batch, draws)` that returns the batch scaled or augmented. It takes its random
            numbers from `draws`.
    """

    def __init__(self, columns: Mapping[str, Any], transform: Transform | None = None) -> None:
        self._home = {name: _as_column(values) for name, values in columns.items()}
        lengths = {name: len(values) for name, values in self._home.items()}
        if len(set(lengths.values())) != 1:
            raise DataError(f"InMemory needs columns of one length, a row for each sample, and got {lengths}.")
        self._columns, self._transform, self.device = self._home, transform, CPU
        self.targets = self._home.get("targets")
        self.nbytes = sum(values.nbytes for values in self._home.values() if isinstance(values, Tensor))

    def __len__(self) -> int:
        return len(next(iter(self._home.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Serve wrappers such as `Subset`. Torch's generator is keyed by the sample here, and so are the draws."""
        draws = Draws(int(torch.randint(2**62, ())), [0], self.device)
        return {name: values[0] for name, values in self.get_batch([range(len(self))[index]], draws).items()}

    def get_batch(self, indices: Sequence[int], draws: Draws) -> dict[str, Any]:
        rows = send(torch.from_numpy(np.asarray(indices)), self.device)
        batch = {
            name: values.index_select(0, rows) if isinstance(values, Tensor) else [values[index] for index in indices]
            for name, values in self._columns.items()
        }
        return self._transform(batch, draws) if self._transform else batch

    def place(self, device: torch.device) -> None:
        self.device = device
        self._columns = {
            name: move(values, device) if isinstance(values, Tensor) else values for name, values in self._home.items()
        }


def _as_column(values: Any) -> Any:
    """Numbers become a tensor, of the type that collating them would give. Text and the like stay a list."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if values and all(isinstance(value, int | float | np.number) for value in values):
        return torch.from_numpy(np.asarray(values))
    return torch.stack(values) if values and isinstance(values[0], Tensor) else values
