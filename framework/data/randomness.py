"""Randomness that is keyed, not carried: what is drawn depends on the key, and on nothing drawn before."""

import hashlib
import random

import numpy as np
import torch


def key(*parts: int | str) -> int:
    """A 63-bit hash that is the same in every process, on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`; with a GPU as `device`, its generator too."""
    # Not torch.manual_seed, which visits every kind of device and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
