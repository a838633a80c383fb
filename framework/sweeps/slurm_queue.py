"""Asking and telling SLURM. Only `squeue` is asked for states, since many clusters have no `sacct`."""

import os
import re
import subprocess
from typing import NamedTuple

from framework.errors import LockstepError

_TIMEOUT = 120


class Job(NamedTuple):
    state: str
    reason: str | None


def call(*command: str) -> str:
    """A failure is an error, and never an empty queue: that would have every trial submitted twice."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT, env=environment
        )
    except FileNotFoundError:
        raise LockstepError(f"{command[0]} was not found. Run this on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise LockstepError(f"{command[0]} gave no answer in {_TIMEOUT} s. Try again when SLURM answers.") from None
    if done.returncode:
        raise LockstepError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def jobs_named(name: str) -> dict[str, Job]:
    """Return the jobs of this name by id, with one entry for each element of an array."""
    lines = call("squeue", "--all", "--array", "--noheader", f"--name={name}", "--format=%i|%T|%r").splitlines()
    rows = [line.strip().split("|", 2) for line in lines if line.count("|") >= 2]
    return {job: Job(state, None if reason == "None" else reason) for job, state, reason in rows}


def has_own_jobs() -> bool:
    return bool(call("squeue", "--all", "--me", "--noheader", "--format=%i").strip())


def max_array_size() -> int:
    """0 where arrays are turned off."""
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", call("scontrol", "show", "config"), re.MULTILINE)
    return int(found[1]) if found else 1000


def nodes_of_allocation() -> list[str]:
    return call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
