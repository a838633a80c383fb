"""How much more memory this process may take. Under SLURM or Docker, that is less than the machine has free."""

import math
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from framework.utils import cgroups

# For cgroups of versions 2 and 1: the controller, the limit, the usage, and the part of it that is only a cache.
_FILES = (
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)
_STACK_BYTES = 2**24  # A new thread reserves this much at most, and uses little of it.


def available_memory() -> int:
    """Return the bytes that all processes of the job on this machine may still take."""
    return min([int(psutil.virtual_memory().available), *(limit - used for limit, used in _groups())])


def total_memory() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _groups())])


def room_in_process() -> float:
    """What `ulimit -v` and `ulimit -d` leave this process."""
    sizes = psutil.Process().memory_info()
    used = {resource.RLIMIT_AS: sizes.vms, resource.RLIMIT_DATA: getattr(sizes, "data", 0)}
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    return min((limits[kind] - used[kind] for kind in used if limits[kind] != resource.RLIM_INFINITY), default=math.inf)


@contextmanager
def refusing_allocations(room: float) -> Iterator[None]:
    """On Linux, an allocation past `room` more bytes raises an error. A cgroup would kill the process for it."""
    before, used = resource.getrlimit(resource.RLIMIT_DATA), getattr(psutil.Process().memory_info(), "data", math.inf)
    wanted = used + max(room, 0) + _STACK_BYTES * (torch.get_num_threads() + 1)
    if wanted < (math.inf if before[0] == resource.RLIM_INFINITY else before[0]):
        resource.setrlimit(resource.RLIMIT_DATA, (int(wanted), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _groups() -> Iterator[tuple[int, int]]:
    """The limit of each cgroup that has one, and what is used of it."""
    for controller, limit, usage, cache in _FILES:
        for group in cgroups.groups(controller):
            with suppress(OSError, ValueError):  # No such group, or no limit.
                cached = re.findall(rf"^{cache} (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                yield int((group / limit).read_text()), int((group / usage).read_text()) - sum(map(int, cached))
