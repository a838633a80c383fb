"""How many updates a pruned search needs to reach the best validation loss of a random search, on digits."""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import framework
from framework.sweeps.executors import local, trial_main
from framework.utils.commands import exit_code_of
from framework.utils.imports import import_training_libraries

SPACE = {
    "optimizer.lr": framework.LogUniform(1e-5, 1e-1),
    "optimizer.weight_decay": framework.LogUniform(1e-5, 1),
    "model.dropout": framework.Uniform(0, 0.7),
    "model.hidden": framework.LogUniform(16, 256, integer=True),
}


class ForkedTrial:
    """Updates are counted here, and not seconds, so a trial need not import torch anew."""

    def __init__(self, command: list[str], stdout: Any, **_: Any) -> None:
        if (pid := os.fork()) == 0:
            sys.stdout = sys.stderr = stdout
            os._exit(exit_code_of(lambda: trial_main._run(Path(command[-1]))))
        self.returncode = psutil.Process(pid).wait()

    def poll(self) -> int | None:
        return self.returncode


def search(
    folder: Path, seed: int, epochs: int, draws: int, sampler: str, pruner: str | None
) -> list[tuple[int, float]]:
    """For each trial in turn, the updates so far and the best final loss so far."""
    fixed = {"training.seed": seed, "training.max_epochs": epochs, "training.evaluation_interval": None}
    with (
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(local, "subprocess", mock.Mock(Popen=ForkedTrial)),
    ):
        framework.sweep(
            "digits",
            SPACE,
            overrides=fixed | {"loggers": None, "training.device": "cpu"},
            draws=draws,
            sampler={"name": sampler, "seed": seed + 100 * bool(pruner)},  # Or both would begin with the same draws.
            pruner=pruner,
            metric="loss",
            at_once=1,
            folder=folder,
            argv=[],
        )
    progress = [(0, float("inf"))]
    for run in sorted((folder / "trials").iterdir()):
        loss = (
            json.loads(result.read_text())["val"]["loss"] if (result := run / "result.json").exists() else float("inf")
        )
        updates = json.loads((run / "status.json").read_text())["update"]
        progress.append((progress[-1][0] + updates, min(progress[-1][1], loss)))
    return progress[1:]


def compare(folder: Path, seed: int, options: argparse.Namespace) -> str:
    updates, target = search(folder / f"random-{seed}", seed, options.epochs, options.trials, "random", None)[-1]
    progress, draws = [(0, float("inf"))], 0
    while progress[-1][1] > target and progress[-1][0] < updates:
        draws += options.trials // 3 + 1
        progress = search(folder / f"{options.pruner}-{seed}", seed, options.epochs, draws, "tpe", options.pruner)
    at_half = min([loss for spent, loss in progress if spent <= updates / 2], default=float("inf"))
    reached = [
        (number, spent) for number, (spent, loss) in enumerate(progress, 1) if loss <= target and spent <= updates
    ]
    cost = f"{reached[0][1] / updates:.2f} | {reached[0][0]}" if reached else "over 1 | -"
    return f"| {seed} | {target:.4f} | {at_half:.4f} | {cost} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--trials", type=int, default=30, help="of the random search")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pruner", default="halving")
    parser.add_argument("--folder", type=Path, help="keep the sweeps here, so that a second start goes on")
    options = parser.parse_args()
    import_training_libraries()
    print("| Seed | Random search | Pruned search, within half the updates | Share of the updates needed | Trials |")
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            print(compare(options.folder or Path(scratch), seed, options), flush=True)


if __name__ == "__main__":
    main()
