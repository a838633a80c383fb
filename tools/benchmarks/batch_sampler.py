"""Memory and time to reach the middle of an epoch: the batch sampler beside torch's sampler, which must be replayed.

python tools/benchmarks/batch_sampler.py [SAMPLES ...]
"""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from itertools import islice

import numpy as np
from torch.utils.data import BatchSampler as TorchBatchSampler
from torch.utils.data import RandomSampler, WeightedRandomSampler

from framework.data.loading.sampler import BatchSampler

BATCH = 256


def measure(resume: Callable[[], object]) -> tuple[float, float]:
    """Median milliseconds of three runs, and peak MB of Python's and NumPy's memory in a fourth."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        resume()
        times.append(time.perf_counter() - began)
    tracemalloc.start()
    resume()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times) * 1e3, peak / 1e6


def compare(size: int, weights: np.ndarray | None) -> None:
    middle = size // BATCH // 2

    def replay() -> object:
        sampler = RandomSampler(range(size)) if weights is None else WeightedRandomSampler(weights, size)
        return next(islice(TorchBatchSampler(sampler, BATCH, drop_last=False), middle, None))

    ours, theirs = measure(lambda: BatchSampler(size, BATCH, 0, weights).samples(middle + 1)), measure(replay)
    print(
        f"{size:>10,} {'shuffle' if weights is None else 'weighted':9} plan {ours[0]:6.1f} ms {ours[1]:6.1f} MB   "
        f"torch {theirs[0]:7.1f} ms {theirs[1]:6.1f} MB   ratios {theirs[0] / ours[0]:.0f}x, {theirs[1] / ours[1]:.0f}x"
    )


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (1_000_000, 10_000_000)):
        compare(size, None)
        compare(size, np.ones(size))
