"""What the chaos tool does to a running job."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.processes import Command

WARNINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
KINDS = {"one signal": 9, "two signals": 4, "in start-up": 2, "in recovery": 3, "full disk": 2, "cut network": 1}
NEED_ROOT = ("full disk", "cut network")


@dataclass
class Target:
    nodes: list[Command]
    run: Path
    namespace: int  # A process in the job's own network.

    @property
    def is_running(self) -> bool:
        return any(node.process.poll() is None for node in self.nodes) and not (self.run / "result.json").exists()

    def wait(self, seconds: float, until: Path | None = None) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and self.is_running and not (until and until.exists()):
            time.sleep(0.002 if until else 0.02)


def strike(kind: str, target: Target, generator: random.Random) -> list[str]:
    """Return the faults that struck a job that was still at work."""
    if kind == "full disk":
        return _fill_disk(target)
    if kind == "cut network":
        return _cut_network(target)
    if kind == "in recovery":
        struck = _signal(target, generator, signal.SIGKILL, "worker")
        # While a survivor writes or, in an elastic job, while the nodes regroup.
        delay = generator.uniform(0.1, 1.5) if len(target.nodes) > 1 else 0.1
        target.wait(delay, until=None if len(target.nodes) > 1 else target.run / "checkpoints" / ".rescue")
        return struck + _signal(target, generator, generator.choice([signal.SIGKILL] * 4 + [signal.SIGSTOP]), "worker")
    struck = _any_signal(target, generator)
    if kind == "two signals":
        time.sleep(generator.random() / 10)
        struck += _any_signal(target, generator)
    return struck


def _any_signal(target: Target, generator: random.Random) -> list[str]:
    number = generator.choices([signal.SIGKILL, signal.SIGSTOP, generator.choice(WARNINGS)], [5, 1, 3])[0]
    # A frozen launcher has nobody to end it, and its workers just finish.
    others = [] if number == signal.SIGSTOP else ["launcher", "node"]
    return _signal(target, generator, number, generator.choice(["worker", "worker", "worker", "loader", *others]))


def _signal(target: Target, generator: random.Random, number: signal.Signals, wanted: str) -> list[str]:
    node, pick = generator.choice(target.nodes), generator.randrange(12)
    found: dict[str, list[psutil.Process]] = {"node": node.members(), "launcher": [], "worker": [], "loader": []}
    for process in found["node"]:
        with suppress(psutil.Error):
            if process.pid == node.process.pid:
                found["launcher"].append(process)
            elif "watchdog" not in str(process.cmdline()):
                found["worker" if process.ppid() == node.process.pid else "loader"].append(process)
    if len(target.nodes) > 1:  # An elastic node's other workers only wait for their turn.
        found["worker"] = [process for process in found["worker"] if _has_children(process)]
    name = next((name for name in (wanted, "worker") if found[name]), None)
    if name is None or not target.is_running:
        return []
    landed = False
    for process in found[name] if name == "node" else [found[name][pick % len(found[name])]]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            landed = True
    return [f"{number.name} to a {name}"] * landed


def _has_children(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.children())
    return False


def _fill_disk(target: Target) -> list[str]:
    struck, filler = ["full disk"] * target.is_running, target.run.parent / "filler"
    room = os.statvfs(filler.parent)
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, max(1, room.f_bavail * room.f_frsize - 2**21))
        file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(4096))
    target.wait(2)
    filler.unlink()
    return struck


def _cut_network(target: Target) -> list[str]:
    struck, link = (
        ["cut network"] * target.is_running,
        ["nsenter", f"--target={target.namespace}", "--net", "ip", "link"],
    )
    subprocess.run([*link, "set", "lo", "down"], check=True)
    target.wait(5)
    subprocess.run([*link, "set", "lo", "up"], check=True)
    return struck
