"""A real two-node SLURM cluster in network namespaces. Without root or SLURM these tests fail; they never skip."""

import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.support.warm_train import WarmTrain

SCRIPT = ROOT / "tools" / "slurm-cluster"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._warm = {}

    def client(self, name):
        return self.folder / "slurm-state" / "bin" / name

    def on(self, host):
        return [SCRIPT, "on-host", self.folder, host]

    def train_on(self, host):
        if host not in self._warm:
            self._warm[host] = WarmTrain(self.on(host))
        return [self._warm[host]]

    def close(self):
        for train in self._warm.values():
            train.close()

    def set_link(self, host, state):
        subprocess.run([*self.on("login"), "ip", "link", "set", host, state], check=True, timeout=10)


@pytest.fixture(scope="session")
def cluster():
    folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))  # Socket names allow only a short path.
    try:
        subprocess.run([SCRIPT, "up", folder], check=True, timeout=120, stdout=subprocess.DEVNULL)
        with closing(Cluster(folder)) as running:
            yield running
    finally:
        subprocess.run([SCRIPT, "down", folder], check=True, timeout=60)
        shutil.rmtree(folder)
