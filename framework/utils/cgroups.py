"""The control groups of this process, in which SLURM, Docker and Kubernetes set its limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

RUNS_SIDE_BY_SIDE = "LOCKSTEP_RUNS_SIDE_BY_SIDE"  # A variable: so many runs share this one's machine or GPU.

_ROOT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def groups(controller: str) -> list[Path]:
    """This process's folder and those above it, since a limit may be on any. Version 2 has the controller ""."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    paths = (path for _, names, path in (line.split(":", 2) for line in lines) if controller in names.split(","))
    own = Path(next(paths, "").lstrip("/"))
    return [_ROOT / controller / part for part in (own, *own.parents)]


def cpu_quotas() -> Iterator[float]:
    """Yield each limit on CPU time, in cores. The affinity mask does not show them."""
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for group in groups(controller):
            with suppress(OSError, ValueError):  # No such group, or no limit.
                allowed, period = (int(word) for name in files for word in (group / name).read_text().split())
                if allowed > 0:
                    yield allowed / period
