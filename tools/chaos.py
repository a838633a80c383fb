"""Strike runs at seeded random moments; check for hangs, processes that are left, and wrong weights.

    python tools/chaos.py --faults 1000 --record chaos.jsonl

A trial is one run, which is struck and started again several times, then left to finish, and compared with one that was
left alone. With --record, Ctrl-C stops the tool, and the same command goes on. A full disk and a cut network need root.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from tests.support import runs
from tests.support.processes import Command, wait_until
from tests.support.warm_train import WarmTrain
from tools.chaos_faults import KINDS, NEED_ROOT, Target, strike
from tools.chaos_jobs import IMPORTS, Job, write_data

HANG_SECONDS = 90  # Without an update. A launcher allows a worker 60 s to exit after a success.
IS_ROOT = os.geteuid() == 0
OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


class Lane:
    """Runs one trial at a time. As root, it has a network and a small disk of its own."""

    def __init__(self, folder: Path, shared: Path, undo: contextlib.ExitStack) -> None:
        self._folder, self._shared, self._disk = folder, shared, folder / "disk"
        self._disk.mkdir(parents=True)
        if IS_ROOT:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", self._disk], check=True)
            undo.callback(subprocess.run, ["umount", "--lazy", self._disk], check=True)
        self._train = undo.enter_context(contextlib.closing(WarmTrain(OWN_NETWORK * IS_ROOT, IMPORTS)))
        self._nodes: list[Command] = []

    def trial(self, seed: int, strikes: int) -> dict[str, Any]:
        generator = random.Random(seed)
        job, run, struck = Job.draw(generator), self._disk / "run", list[str]()
        kinds = {kind: weight for kind, weight in KINDS.items() if IS_ROOT or kind not in NEED_ROOT}
        outcome = {"seed": seed, "experiment": job.experiment, "layout": job.layout, "faults": struck, "problem": None}
        shutil.rmtree(run, ignore_errors=True)
        try:
            reference = self._reference(job)
            for kind in generator.choices(list(kinds), list(kinds.values()), k=strikes):
                if not (run / "result.json").exists():
                    self._attempt(job, run, kind, generator, struck)
            self._finish(job, run)
            gap = runs.gap(run, reference)
            assert gap <= (1e-5 if job.layout == "elastic" else 0), f"The weights differ by {gap}."
            runs.assert_same_history(run, reference, 1e-4)
        except AssertionError as problem:
            outcome["problem"] = "\n".join([str(problem), *(node.output[-3000:] for node in self._nodes)])
        finally:
            for node in self._nodes:
                node.kill()
        return outcome

    def _attempt(self, job: Job, run: Path, kind: str, generator: random.Random, struck: list[str]) -> None:
        events = self._start(job, run, pace=0.02)
        target = Target(self._nodes, run, self._train.pid)
        if kind != "in start-up":
            wait_until(
                lambda: runs.events(events, "update") or not target.is_running, HANG_SECONDS, lambda: "No update."
            )
        time.sleep(generator.random() * (1 if kind == "in start-up" else 0.2))
        struck += (faults := strike(kind, target, generator))
        if job.nodes > 1:
            self._stop_once_it_goes_on(target, events)
        self._wait_while_it_trains(events)
        self._await_end()
        if job.keeps_every_update and kind == "one signal" and faults and faults[0].endswith("to a worker"):
            made = max([0, *(event["update"] for event in runs.events(events, "update"))])
            names = [path.name for path in run.glob("checkpoints/update-*")]
            saved = max([0, *(int(name[7:15]) for name in names)])
            assert made - saved <= 1, f"After {faults[0]} at update {made}, the checkpoint is of update {saved}."

    def _stop_once_it_goes_on(self, target: Target, events: Path) -> None:
        since = time.time()

        def has_gone_on() -> bool:
            """With new workers or, if the fault did not disturb it, for longer than a freeze takes to be noticed."""
            starts, updates = (runs.events(events, kind) for kind in ("start", "update"))
            latest = updates[-1]["time"] if updates else 0
            return any(since < event["time"] < latest for event in starts) or latest > since + 1

        wait_until(lambda: not target.is_running or has_gone_on(), HANG_SECONDS, lambda: "The job does not go on.")
        for node in self._nodes if target.is_running else ():
            with contextlib.suppress(ProcessLookupError):
                node.process.send_signal(signal.SIGTERM)

    def _finish(self, job: Job, run: Path, is_reference: bool = False) -> None:
        events = self._start(job, run, 0, is_reference)
        self._wait_while_it_trains(events)
        assert set(self._await_end()) == {0}, "A run that was left alone has failed."

    def _wait_while_it_trains(self, events: Path) -> None:
        """Beside other lanes, a run on four ranks may take longer than a hang is given."""
        began = time.time()
        while any(node.process.poll() is None for node in self._nodes):
            time.sleep(0.1)
            if time.time() - began > HANG_SECONDS:
                began = max([0, *(event["time"] for event in runs.events(events, "update"))])
                assert time.time() - began < HANG_SECONDS, f"No update and no end for {HANG_SECONDS} s."

    def _reference(self, job: Job) -> Path:
        reference = self._shared / f"{job.experiment}, {job.layout}"
        if not reference.exists():
            self._finish(job, run := self._folder / "reference", is_reference=True)
            with contextlib.suppress(OSError):  # Another lane was quicker.
                run.rename(reference)
            shutil.rmtree(run, ignore_errors=True)
        return reference

    def _start(self, job: Job, run: Path, pace: float, is_reference: bool = False) -> Path:
        shutil.rmtree(scratch := self._folder / "attempt", ignore_errors=True)
        words = [*job.words(self._shared / "data", is_reference), f"env.save_dir={run}"]
        env = {"LAB_EVENTS": runs.events_folder(scratch / "run"), "LAB_PACE": pace, "TMPDIR": scratch}
        env |= {"LOCKSTEP_DATA_DIR": self._folder / "cache", "LAB_QUICK_EXIT": 1}
        self._nodes = [Command([self._train, *words], scratch, env) for _ in range(1 if is_reference else job.nodes)]
        return scratch / "run"

    def _await_end(self) -> list[int]:
        codes = [node.wait(HANG_SECONDS) for node in self._nodes]
        for node, code in zip(self._nodes, codes, strict=True):
            node.assert_leaves_nothing(within=20)
            assert code <= 0 or node.output.strip(), f"Exit code {code}, and no word of why."
        return codes


def run_trials(options: argparse.Namespace, outcomes: list[dict[str, Any]], folder: Path) -> None:
    done, stopping, lock = {outcome["seed"] for outcome in outcomes}, threading.Event(), threading.Lock()
    seeds: Iterator[int] = (seed for seed in count(options.seed) if seed not in done)
    with contextlib.redirect_stdout(io.StringIO()):
        write_data(folder / "data")

    def work(lane: Lane) -> None:
        while not stopping.is_set() and sum(len(outcome["faults"]) for outcome in outcomes) < options.faults:
            with lock:
                seed = next(seeds)
            outcome = lane.trial(seed, options.strikes)
            with lock:
                outcomes.append(outcome)
                verdict = f"FAILED: {outcome['problem']}" if outcome["problem"] else "passed"
                print(f"seed {seed}: {outcome['experiment']}, {outcome['layout']}, {outcome['faults']}: {verdict}")
                if options.record:
                    with options.record.open("a") as file:
                        print(json.dumps(outcome), file=file)

    def stop(*_: object) -> None:
        print("Stopping after the trials in hand.")
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with contextlib.ExitStack() as undo, ThreadPoolExecutor(options.lanes) as threads:
        lanes = [Lane(folder / f"lane{number}", folder, undo) for number in range(options.lanes)]
        list(threads.map(work, lanes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=20, help="go on until so many have struck")
    parser.add_argument("--strikes", type=int, default=10, help="the most in one trial")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--lanes", type=int, default=1, help="trials at one time")
    parser.add_argument("--record", type=Path, help="a file of the trials so far")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    outcomes = runs.json_lines(options.record) if options.record and options.record.exists() else []
    with tempfile.TemporaryDirectory(prefix="chaos-") as name:
        run_trials(options, outcomes, Path(name))
    faults = Counter(fault for outcome in outcomes for fault in outcome["faults"])
    failed = sum(bool(outcome["problem"]) for outcome in outcomes)
    print(*(f"{number:5} {fault}" for fault, number in faults.most_common()), sep="\n")
    print(f"{faults.total()} faults struck in {len(outcomes)} trials, of which {failed} failed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
