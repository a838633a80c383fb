"""Kill one host of an elastic Horovod job at seeded random moments, and check the final weights. Needs root."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from tests.support import host_kills, runs
from tests.support.isolation import isolation


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    options, passed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name, isolation(folder := Path(name)) as isolated:
        runs.train(folder / "reference")
        for seed in range(options.seed, options.seed + options.trials):
            try:
                print(f"seed {seed}: {host_kills.trial(isolated, folder, folder / 'reference', seed)}", flush=True)
                passed += 1
            except AssertionError as error:
                print(f"seed {seed}: FAILED\n{error}", flush=True)
    print(f"{passed} of {options.trials} trials passed")
    return int(passed < options.trials)


if __name__ == "__main__":
    sys.exit(main())
