"""Measuring the tensors of a trial pass. It counts bytes, so it says the same on every rank and at every start."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

_PRECISION = 1.01  # Live storages are added up again only once the peak may have grown by this factor.


class MemoryMeter(TorchDispatchMode):
    """While it is entered, `peak` follows the most bytes that new tensors hold at once. Past `limit`, it raises.

    An operation that writes to one of the `guarded` tensors is noticed too, and undone on leaving.
    """

    def __init__(self, device: torch.device, guarded: Iterable[Tensor], limit: float) -> None:
        super().__init__()
        self._device_type, self._limit, self._guarded = device.type, limit, set(_storages(list(guarded)))
        # Kept from one pass to the next, since FSDP empties and refills the storages of its first pass.
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._originals: dict[UntypedStorage, UntypedStorage] = {}
        self.peak = self._at_most = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """A trial compiles nothing. Hiding this class from the compiler would import that, which takes seconds."""
        return False

    def __enter__(self) -> Any:
        self.peak = self._at_most = 0
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        while self._originals:
            storage, original = self._originals.popitem()
            storage.copy_(original)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented  # A DTensor comes back with its local tensors.
        kwargs = kwargs or {}
        written = args[:1] if operation.overloadpacket.__name__.endswith("_") else [kwargs.get("out")]
        for storage in self._guarded.intersection(_storages(written)).difference(self._originals):
            self._originals[storage] = storage.clone()
        result = operation(*args, **kwargs)
        for storage in set(_storages([result])).difference(_storages([*args, *kwargs.values()])):
            if storage.device.type == self._device_type:
                self._storages.add(storage)
                self._at_most += storage.nbytes()
        if self._at_most > _PRECISION * self.peak:
            self._at_most = sum(storage.nbytes() for storage in self._storages)
            self.peak = max(self.peak, self._at_most)
            if self.peak > self._limit:
                raise torch.OutOfMemoryError("The trial has used up its memory.")
        return result


def _storages(values: Iterable[Any]) -> Iterator[UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value.untyped_storage()
