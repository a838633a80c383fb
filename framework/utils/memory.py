"""How much more memory this process may take. Under SLURM or Docker, that is less than the machine has free."""

import re
from collections.abc import Iterator
from contextlib import suppress

import psutil

from framework.utils import cgroups

# For cgroups of versions 2 and 1: the controller, the limit, the usage, and the part of it that is only a cache.
_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    return min([int(psutil.virtual_memory().available), *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    for controller, limit, usage, cache in _FILES:
        for group in cgroups.groups(controller):
            with suppress(OSError, ValueError):  # No such group, or no limit.
                cached = re.search(rf"^{cache} (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                used = int((group / usage).read_text()) - (int(cached[1]) if cached else 0)
                yield int((group / limit).read_text()) - used
