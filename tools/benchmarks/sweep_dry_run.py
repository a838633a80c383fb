"""A dry run of 1,000 trials, beside Hydra composing as many configs from the same tree.

python tools/benchmarks/sweep_dry_run.py [TRIALS]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from hydra import compose, initialize_config_dir

from framework.config.projects import DEFAULTS

HYDRA_SAMPLE = 20


def lockstep_seconds(trials: int) -> float:
    words = ["config=digits", "model=mlp,convnet", "optimizer.lr=tag(log,interval(1e-4,1e-1))", "--seeds=5"]
    words += [f"--draws={trials // 10}", "slurm.nodes=2", "--dry-run"]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [Path(sys.executable).with_name("lockstep"), "sweep", *words]
        output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
        assert f"Would start {trials} of {trials} trials" in output, output[-500:]
        return time.perf_counter() - began


def hydra_seconds_each() -> float:
    with warnings.catch_warnings(action="ignore"), initialize_config_dir(str(DEFAULTS.parent), version_base="1.3"):
        began = time.perf_counter()
        for number in range(HYDRA_SAMPLE):
            compose(DEFAULTS.stem, [f"optimizer.lr={number}"])
        return (time.perf_counter() - began) / HYDRA_SAMPLE


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    ours, theirs = lockstep_seconds(trials), trials * hydra_seconds_each()
    print(f"{trials} trials: the dry run {ours:.1f} s; hydra.compose alone {theirs:.1f} s; ratio {theirs / ours:.1f}")
