"""Arrays of bytes that the processes of a node fill and read together. The memory goes with the last of them."""

import mmap
import os
import secrets
import struct
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_SHAPE = struct.Struct("3I")
_HEADER = 16  # The shape, and in the last byte whether the slot is filled.

IS_AVAILABLE = hasattr(os, "memfd_create")


class SharedArrays:
    """Slots of one size. Whoever fills a slot writes the same bytes, so there is no lock."""

    def __init__(self, descriptor: int, slot_bytes: int) -> None:
        self._descriptor, self._slot_bytes, self._map = descriptor, slot_bytes, mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, slots: int, slot_bytes: int) -> Self:
        """Memory is taken only as slots are filled."""
        descriptor = os.memfd_create(f"lockstep-{secrets.token_hex(8)}")
        try:
            os.ftruncate(descriptor, slots * (_HEADER + slot_bytes))
            return cls(descriptor, slot_bytes)
        except OSError:
            os.close(descriptor)
            raise

    @property
    def address(self) -> tuple[str, str, int]:
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return path, os.readlink(path), self._slot_bytes

    @classmethod
    def open(cls, path: str, name: str, slot_bytes: int) -> Self | None:
        """Open another process's arrays. Return None in another container, where the path is not theirs."""
        try:
            return cls(os.open(path, os.O_RDWR), slot_bytes) if os.readlink(path) == name else None
        except OSError:
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return self.open, self.address

    def get(self, slot: int) -> NDArray[np.uint8] | None:
        start = slot * (_HEADER + self._slot_bytes)
        if not self._map[start + _HEADER - 1]:
            return None
        return np.ndarray(_SHAPE.unpack_from(self._map, start), np.uint8, self._map, start + _HEADER).copy()

    def put(self, slot: int, array: NDArray[Any]) -> None:
        """Store an array in a slot, or do nothing if it does not fit."""
        if array.dtype == np.uint8 and array.ndim == 3 and array.nbytes <= self._slot_bytes:
            start = slot * (_HEADER + self._slot_bytes)
            self._map[start + _HEADER : start + _HEADER + array.nbytes] = array.tobytes()
            self._map[start : start + _SHAPE.size] = _SHAPE.pack(*array.shape)
            self._map[start + _HEADER - 1] = 1

    def close(self) -> None:
        self._map.close()
        os.close(self._descriptor)
