"""Each engine's time an update, beside ddp. Needs root and `make engines`.

python tools/benchmarks/engines.py [--rounds=3] [--updates=100] [NAME ...]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from tests.engines.conformance import XLA_PYTHON
from tests.support.isolation import isolation
from tests.support.ranks import assert_finished, run_jobs

CONFIG = Path(__file__).parent / "workloads" / "configs" / "engines.yaml"
MODELS = {"small": "model.width=64", "large": "model.width=1024"}  # 22 thousand and 4.3 million parameters.
RAY = "launcher=ray launcher.workers=2"
# The cases that share a launch: its number of processes, its Python, and each case's overrides.
LAUNCHES = [
    (
        2,
        sys.executable,
        {name: f"backend={name}" for name in ("ddp", "fsdp", "horovod")}
        | {f"deepspeed-{stage}": f"backend=deepspeed backend.stage={stage}" for stage in (1, 2, 3)},
    ),
    (1, sys.executable, {"ray-ddp": f"{RAY} backend=ddp"}),
    (1, XLA_PYTHON, {"xla": "backend=xla"}),
    (1, XLA_PYTHON, {"xla-spmd": "backend=xla backend.spmd=true"}),
]


def one_round(isolated: list[str], folder: Path, names: list[str], updates: int) -> dict[tuple[str, str], float]:
    times = {}
    for ranks, python, cases in LAUNCHES:
        chosen = [(name, model) for name in cases for model in MODELS if not names or name in ("ddp", *names)]
        common = [f"config={CONFIG}", f"training.max_updates={updates}"]
        jobs = {f"{name}-{model}": [*common, MODELS[model], *cases[name].split()] for name, model in chosen}
        for outcomes in run_jobs(folder, ranks, jobs, 3000, [*isolated, python]).values() if jobs else ():
            assert_finished(outcomes)
        times |= {(name, model): float((folder / f"{name}-{model}" / "ms").read_text()) for name, model in chosen}
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=100)
    options, rounds = parser.parse_args(), []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as name, isolation(Path(name)) as isolated:
            rounds.append(one_round(isolated, Path(name), options.names, options.updates))
    for name, model in rounds[0]:
        ratios = sorted(times[name, model] / times["ddp", model] for times in rounds)
        milliseconds = statistics.median(times[name, model] for times in rounds)
        spread = f"({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"{name:12} {model:6} {milliseconds:7.1f} ms  {statistics.median(ratios):5.2f} x ddp {spread}")


if __name__ == "__main__":
    main()
