"""A real two-node SLURM cluster in network namespaces. Without root or SLURM these tests fail; they never skip."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

SCRIPT = ROOT / "tools" / "slurm-cluster"


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def client(self, name):
        return self.folder / "slurm-state" / "bin" / name

    def on(self, host):
        return [SCRIPT, "on-host", self.folder, host]

    def set_link(self, host, state):
        subprocess.run([*self.on("login"), "ip", "link", "set", host, state], check=True, timeout=10)


@pytest.fixture(scope="session")
def cluster():
    folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))  # Socket names allow only a short path.
    try:
        subprocess.run([SCRIPT, "up", folder], check=True, timeout=120, stdout=subprocess.DEVNULL)
        yield Cluster(folder)
    finally:
        subprocess.run([SCRIPT, "down", folder], check=True, timeout=60)
        shutil.rmtree(folder)
