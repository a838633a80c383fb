"""Race Lockstep at its defaults against each job's usual tool, at that tool's defaults and at its best, on one GPU.

DATA holds banking77/train.csv, gsm8k/train.jsonl.gz, tiny-shakespeare/input.txt and flowers/flower_photos/. On a
machine with no network, it also holds the two tokenizers, as tokenizers/bert and tokenizers/llama.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from contenders import Contender, races
from inputs import make_inputs

_NOTES = re.compile(r"(?:Going on without|Samples are padded|\S+ has no deterministic).{0,160}|training.compile=\w+")


class Started:
    def __init__(self, contender: Contender, folder: Path, small: bool) -> None:
        self.folder = folder
        folder.mkdir()
        counts = {"RACE_WARM": 2 if small else contender.warm, "RACE_TIMED": 1 if small else contender.timed}
        path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
        own = counts | {"RACE_FOLDER": folder, "RACE_STARTED": time.time(), "PYTHONPATH": path, "OMP_NUM_THREADS": 1}
        env = os.environ | {name: str(value) for name, value in own.items()}
        with (folder / "log").open("w") as log:
            command = [sys.executable, *contender.arguments]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env, process_group=0)

    def wait_for(self, name: str, deadline: float) -> bool:
        while not (self.folder / name).exists() and self._process.poll() is None and time.time() < deadline:
            time.sleep(0.05)
        return (self.folder / name).exists()

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def race(contenders: dict[tuple[str, str], Contender], options: argparse.Namespace) -> bool:
    """Print a row for each, and return whether all gave a figure."""
    with tempfile.TemporaryDirectory(prefix="lockstep-race-") as parent, ExitStack() as running:
        started, deadline = {}, time.time() + options.patience
        for number, (name, contender) in enumerate(contenders.items()):
            started[name] = Started(contender, Path(parent, str(number)), options.small)
            running.callback(started[name].end)
            if options.small:  # A CPU takes them in turn.
                started[name].wait_for("ready", deadline)
        for own in started.values():
            if not own.wait_for("ready", deadline):
                own.end()
        firsts, failures = dict[str, float](), []
        for (job, name), own in started.items():
            (own.folder / "go").touch()
            has_figures = own.wait_for("figures.json", time.time() + 60)
            own.end()
            log = (own.folder / "log").read_text(errors="replace")
            if options.logs:
                with options.logs.open("a") as file:
                    file.write(f"\n==== {job}, {name}\n{log}")
            if not has_figures:
                failures.append(f"\n{job}, {name} gave no figure:\n{log[-2000:]}")
                continue
            found = json.loads((own.folder / "figures.json").read_text())
            ratio = firsts.setdefault(job, found["ms"]) / found["ms"]
            cells = [job, name, f"{found['ms']:.1f}", f"{ratio:.2f}", f"{found['gb']:.1f} ({found['reserved_gb']:.1f})"]
            print(
                "|",
                " | ".join([*cells, f"{found['warm_seconds']:.0f}", "; ".join(_NOTES.findall(log))]),
                "|",
                flush=True,
            )
    print(*failures, sep="\n", end="", flush=True)
    return not failures


def main() -> int:
    known = list(races(Path(), Path(), False))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("groups", nargs="+", metavar="RACE", help=f"of {', '.join(known)}; A+B warm up together")
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    parser.add_argument("--patience", type=float, default=300, help="seconds for a group to warm up")
    parser.add_argument("--logs", type=Path, help="a file to which all that the contenders printed is added")
    parser.add_argument("--small", action="store_true", help="try the setup on a CPU, with tiny models")
    options = parser.parse_args()
    groups = [group.split("+") for group in options.groups]
    if unknown := {name for group in groups for name in group} - set(known):
        parser.error(f"there is no race {unknown.pop()}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the contenders are ended.
    with tempfile.TemporaryDirectory(prefix="lockstep-race-inputs-") as inputs:
        data, passed = options.data.resolve(), True
        defined = races(data, Path(inputs), options.small)
        needed = {own for group in groups for name in group for own in defined[name].inputs}
        make_inputs(needed, data, Path(inputs), options.small)
        print("| Race | Contender | ms | Against the first | Peak GB (reserved) | Seconds to warm up | Notes |")
        print("|---|---|---|---|---|---|---|", flush=True)
        for group in groups:
            everyone = {(job, name): own for job in group for name, own in defined[job].contenders.items()}
            passed &= race({key: own for key, own in everyone.items() if re.search(options.only, key[1])}, options)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
