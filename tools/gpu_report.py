"""Run the GPU tests, benchmarks and races, each within a time limit, and write one report. This is `make test-gpu`.

It needs no network and no installed Lockstep: it runs the clone with this Python's torch. The small libraries that
this Python lacks come from the wheels in `.whl/`, which `make gpu-wheels` fetches on another machine.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Collecting all of tests/ would import libraries that no GPU test needs.
TEST_FILES = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in path.read_text())
WORKLOADS = ("gpu-convnet", "gpu-resnet18", "gpu-bert")
RACES = ("sft-135m+gpt", "lora-1b", "banking77+generation", "photographs")  # Each group fits into 80 GB.
POST_TRAINING = ("dpo", "grpo")  # These need TRL, and a model from the hub or its cache.
DESCRIBE = """
import platform, torch
cards = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
print(f"Python {platform.python_version()}, torch {torch.__version__}, GPUs: {', '.join(cards) or 'none'}")
"""


@dataclass
class Outcome:
    name: str
    verdict: str
    seconds: float
    output: str


def install_missing_wheels(wheels: Path, site: Path) -> None:
    """Only what is absent, so that the machine's own torch and its libraries stay as they are."""
    present = {_normalised(found.name) for found in importlib.metadata.distributions()}
    found = {_normalised(wheel.name.partition("-")[0]): wheel for wheel in sorted(wheels.glob("*.whl"))}
    wanted = found.keys() - present
    if "pydantic" in wanted:  # It may need a newer one than the machine has.
        wanted |= {"pydantic_core", "typing_extensions"} & found.keys()
    if wanted:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
        subprocess.run([*pip, *(found[name] for name in wanted)], check=True)


def _normalised(name: str) -> str:
    return name.lower().replace("-", "_")


def run(name: str, arguments: list[str], env: dict[str, str], seconds: float) -> Outcome:
    """What a step printed before its time ran out is kept."""
    print(f"{name} ...", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            process.terminate()  # A race then ends its contenders, which have process groups of their own.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Outcome(name, verdict, time.monotonic() - began, log.read().strip())


def steps(options: argparse.Namespace) -> dict[str, list[str]]:
    side_by_side = ["-n", "8"] if importlib.util.find_spec("xdist") and not options.cpu else []
    tests = ["-m", "pytest", "-m", "gpu", "-ra", "--tb=short", "-p", "no:cacheprovider", *side_by_side]
    speed = ["tools/benchmarks/speed.py", "--rounds=1", *([] if options.compile else ["--no-compile"])]
    benchmarks = {"mlp": ["mlp", "--scale=0.1"]} if options.cpu else {name: [name] for name in WORKLOADS}
    found = {"tests": [*tests, *map(str, TEST_FILES)]} | {name: [*speed, *own] for name, own in benchmarks.items()}
    if options.data:
        race = ["tools/benchmarks/races/run.py", str(options.data.resolve()), *(["--small"] if options.cpu else [])]
        found |= {group: [*race, group] for group in RACES}
        post_training = ["tools/benchmarks/post_training.py", str(options.data.resolve())]
        found |= {name: [*post_training, name, f"--updates={1 if options.cpu else 40}"] for name in POST_TRAINING}
    return {name: arguments for name, arguments in found.items() if name in (options.steps or found)}


def report(machine: str, outcomes: list[Outcome]) -> str:
    lines = ["# GPU report", "", machine, "", "| Step | Verdict | Seconds |", "|---|---|---|"]
    lines += [f"| {outcome.name} | {outcome.verdict} | {outcome.seconds:.0f} |" for outcome in outcomes]
    for outcome in outcomes:
        lines += ["", f"## {outcome.name}", "", "````text", outcome.output, "````"]
    return "\n".join(lines) + "\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ", ".join(WORKLOADS + RACES + POST_TRAINING)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"only of: tests, {names}")
    parser.add_argument("--data", type=Path, help="for the races: the folder that tools/benchmarks/races/run.py reads")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=570, help="for each step (default: 570)")
    parser.add_argument("--compile", action="store_true", help="add the compiled contenders; name one workload")
    parser.add_argument("--cpu", action="store_true", help="try the setup with no GPU: the tests skip, and an MLP runs")
    options = parser.parse_args()
    if unknown := set(options.steps) - steps(options).keys():
        parser.error(f"there is no step {unknown.pop()}. The races need --data.")
    return options


def main() -> int:
    options = parse_options()
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="lockstep-gpu-") as site:
        install_missing_wheels(ROOT / ".whl", Path(site))
        path = os.pathsep.join(filter(None, [site, str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        machine = run("machine", ["-c", DESCRIBE], env, 120)
        if machine.verdict != "passed" or (machine.output.endswith("none") and not options.cpu):
            print(f"{machine.output}\nError: {sys.executable} has no torch that sees a GPU.", file=sys.stderr)
            return 2
        for name, arguments in steps(options).items():
            outcomes.append(run(name, arguments, env, options.seconds))
            options.report.write_text(report(machine.output, outcomes))
            print(f"{name}: {outcomes[-1].verdict}", flush=True)
    print(f"The report is in {options.report}")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
