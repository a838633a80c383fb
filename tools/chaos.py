"""Kill, freeze and signal a two-worker run at seeded random moments; check for hangs, orphans and wrong weights.

    python tools/chaos.py --trials 100 --seed 0

After each strike, the run is continued in this process and compared with one that was left alone.
"""

import argparse
import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil

import framework
from tests.support import runs
from tests.support.processes import TRAIN, Command, wait_until

EXPERIMENT = ["model=mlp", "model.dropout=0.2", "dataset.shift=1", "optimizer=sgd", "training.max_updates=60"]
EXPERIMENT += ["training.evaluation_interval=20", "training.checkpoint_interval=5", "training.log_interval=7"]
LAYOUT = ["launcher.nproc_per_node=2", "training.num_workers=1", "training.device=cpu"]
LIMITS = ["distributed.heartbeat_timeout=4", "distributed.timeout=15"]
HANG_SECONDS = 90  # A launcher allows a worker 60 s to exit after a success.
WARNINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Strike:
    backend: str
    target: str
    number: signal.Signals
    during_start_up: bool
    fraction: float  # Of the start-up, or of the time from there to the result.
    pick: int

    @classmethod
    def draw(cls, generator: random.Random) -> "Strike":
        number = generator.choice([signal.SIGKILL, signal.SIGSTOP, generator.choice(WARNINGS)])
        # A frozen launcher has nobody to end it, and its workers just finish.
        others = {signal.SIGKILL: ["launcher", "all"], signal.SIGSTOP: []}.get(number, ["launcher", "all"])
        target = generator.choice(["worker", "worker", "loader", *others])
        backend = generator.choice(["ddp", "fsdp"])
        return cls(backend, target, number, generator.random() < 0.15, generator.random(), generator.randrange(100))

    def land(self, command: Command) -> str:
        """Return what was struck: the launcher, if no process of the wanted kind exists at this moment."""
        everyone = command.members()
        found: dict[str, list[psutil.Process]] = {"all": everyone, "launcher": [], "worker": [], "loader": []}
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                if process.pid == command.process.pid:
                    found["launcher"].append(process)
                elif "watchdog" not in str(process.cmdline()):
                    found["worker" if process.ppid() == command.process.pid else "loader"].append(process)
        fallbacks = ["worker"] if self.number == signal.SIGSTOP else ["worker", "launcher"]
        target = next((name for name in (self.target, *fallbacks) if found[name]), None)
        if target is None:
            return "nothing"
        for process in found[target] if target == "all" else [found[target][self.pick % len(found[target])]]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(self.number)
        return target


def launch(run: Path, backend: str) -> Command:
    words = [*EXPERIMENT, *LAYOUT, *LIMITS, f"backend={backend}", f"env.save_dir={run}"]
    return Command([TRAIN, "config=digits", *words], run.parent, {"TMPDIR": run.parent})


def await_loop(run: Path, command: Command) -> None:
    wait_until(lambda: (run / "metrics.jsonl").exists() or command.process.poll() is not None, HANG_SECONDS)


def time_clean_run(run: Path, backend: str) -> tuple[float, float]:
    began, command = time.monotonic(), launch(run, backend)
    await_loop(run, command)
    start_up = time.monotonic() - began
    # Up to the result, not the exit: Python takes long to leave, and a strike then tests little.
    wait_until(lambda: (run / "result.json").exists() or command.process.poll() is not None, HANG_SECONDS)
    work = time.monotonic() - began - start_up
    command.expect(0)
    return start_up, work


def trial(strike: Strike, run: Path, reference: Path, phases: tuple[float, float]) -> str:
    command = launch(run, strike.backend)
    try:
        if not strike.during_start_up:
            await_loop(run, command)
        time.sleep(strike.fraction * phases[not strike.during_start_up])
        while (struck := strike.land(command)) == "nothing" and command.process.poll() is None:
            time.sleep(0.1)
        code = command.wait(HANG_SECONDS)
        command.assert_leaves_nothing(within=15)
    finally:
        command.kill()
    assert code <= 0 or command.output.strip(), f"Exit code {code}, and no word of why."
    if code > 128 and "Saved at update" in command.output:
        assert runs.checkpoints(run)[-1].startswith(f"update-{runs.status(run)['update']:08}"), "The stop lost updates."
    with contextlib.redirect_stdout(io.StringIO()):
        framework.train("digits", [*EXPERIMENT, "training.device=cpu", f"env.save_dir={run}"])
    assert runs.gap(run, reference) < 1e-5, f"The weights differ by {runs.gap(run, reference)}."
    logged = [[(row["update"], row["split"]) for row in runs.history(folder)] for folder in (run, reference)]
    assert logged[0] == logged[1], "metrics.jsonl has other lines."
    return f"{strike.number.name} to {struck}, exit {code}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="trial N draws from seed + N, so one can be run alone")
    options = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(prefix="chaos-") as name:
        folder = Path(name)
        phases = {backend: time_clean_run(folder / backend, backend) for backend in ("ddp", "fsdp")}
        for seed in range(options.seed, options.seed + options.trials):
            strike = Strike.draw(random.Random(seed))
            try:
                outcome = trial(strike, folder / str(seed), folder / "ddp", phases[strike.backend])
            except (AssertionError, framework.LockstepError) as problem:
                outcome = "FAILED"
                print(f"seed {seed}: {strike}\n{problem}")
            outcomes[outcome] += 1
            print(f"seed {seed}: {strike.backend}, {outcome}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(f"{options.trials - outcomes['FAILED']} of {options.trials} trials passed")
    return int(outcomes["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
