"""Randomness that is keyed, not carried: what is drawn depends on the key, and on nothing drawn before."""

import hashlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.utils import devices

T = TypeVar("T")

# What each generator gives first after the seed 0.
_PYTHON_FIRST, _NUMPY_FIRST = random.Random(0).random(), np.random.RandomState(0).random_sample()
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_seed_torch, _seed_python = torch.default_generator.manual_seed, super(random.Random, _PYTHON).seed
# As arrays, since NumPy would make one of a number at each use.
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def key(*parts: int | str) -> int:
    """A 63-bit hash that is the same in every process, on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    values = (values ^ (values >> _SHIFTS[0])) * _FACTORS[0]
    values = (values ^ (values >> _SHIFTS[1])) * _FACTORS[1]
    return values ^ (values >> _SHIFTS[2])


def sample_keys(seed: int, samples: Sequence[int]) -> NDArray[np.uint64]:
    """A 63-bit key for each sample. Hashing them one by one would take longer than reading them."""
    return mix(mix(np.asarray(samples, dtype=np.uint64)) + np.uint64(seed)) >> np.uint64(1)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`; with an accelerator as `device`, its generator too."""
    # Not torch.manual_seed, which visits every kind of device and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)
    random.seed(seed)
    if device is not None and device.type != "cpu":
        devices.seed(device, seed)


class SparingSeeder:
    """Gives the results of `seed_all`, but seeds NumPy and `random` only once they have been drawn from.

    Those two take longer to seed than a small sample takes to read.
    """

    def __init__(self) -> None:
        self._numpy = self._python = False

    @property
    def seed(self) -> Callable[[int], object]:
        """It holds for one call of `read`."""
        return self._seed_several if self._numpy or self._python else _seed_torch

    def _seed_several(self, seed: int) -> None:
        _seed_torch(seed)
        if self._numpy:
            np.random.seed(seed >> 31)
        if self._python:  # All that random.seed does with an integer, once it has found that it is one.
            _seed_python(seed)
            _PYTHON.gauss_next = None

    def watching(self, read: Callable[[], T]) -> T:
        """Call `read`, which calls `seed`; and call it again if it drew from a generator that was left out."""
        while True:
            before = self._numpy, self._python
            if not self._numpy:
                np.random.seed(0)
            if not self._python:
                random.seed(0)
            result = read()
            self._numpy = self._numpy or np.random.random_sample() != _NUMPY_FIRST
            self._python = self._python or random.random() != _PYTHON_FIRST
            if before == (self._numpy, self._python):
                return result


class Draws:
    """Random numbers for a batch, a row for each sample. A row depends on its sample, and not on the rest of the batch.

    They are made on the CPU, so they are the same on every device.
    """

    def __init__(self, seed: int, samples: Sequence[int], device: torch.device) -> None:
        self._seed, self._samples, self._device = seed, samples, device
        self._drawn = 0

    def uniform(self, *shape: int) -> Tensor:
        """Draw numbers from 0 up to 1, with the shape (samples, *shape)."""
        return self._on_device((self._bits(shape) >> np.uint64(40)).astype(np.float32) / np.float32(2**24))

    def integers(self, high: int, *shape: int) -> Tensor:
        """Draw integers from 0 up to `high`, which is left out, with the shape (samples, *shape)."""
        return self._on_device((self._bits(shape) % np.uint64(high)).astype(np.int64))

    def _bits(self, shape: tuple[int, ...]) -> NDArray[np.uint64]:
        first, self._drawn = self._drawn, self._drawn + math.prod(shape)
        streams = sample_keys(self._seed, self._samples)
        steps = np.arange(first + 1, self._drawn + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return mix(streams[:, None] + steps).reshape(len(streams), *shape)

    def _on_device(self, values: NDArray[np.generic]) -> Tensor:
        return devices.send(torch.from_numpy(values), self._device)
