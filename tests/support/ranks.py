"""Many runs behind one launch: separately started ranks each call `framework.train` once for every job.

No launcher watches these ranks, so whatever stops them is the framework's own doing.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import framework
from framework.utils.imports import heavy_imports, import_training_libraries
from tests.support import gpus
from tests.support.processes import ROOT, Command, free_port, wait_until
from tests.support.warm_train import shared


def run_jobs(folder, world_size, jobs, deadline=420, python=None):
    """`jobs` maps a name to overrides, among which `fault=...` plants a fault.

    Return name -> each rank's outcome. Unless `python` names an interpreter, only rank 0 starts a new one, which gives
    it a hash seed of its own. The others are forked from a process that has imported torch. That process sees no GPU,
    so ranks that are to use one all start anew.
    """
    listing = folder / f"jobs-{world_size}.json"
    listing.write_text(json.dumps(jobs))
    env = {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    ranks = []
    try:
        for rank in range(world_size):
            program = python or [shared().python if rank and gpus.are_hidden() else sys.executable]
            ranks.append(Command([*program, "-m", __name__, listing], folder, env | {"RANK": rank, "LOCAL_RANK": rank}))
        for rank in ranks:
            rank.expect(0, deadline)
            rank.assert_leaves_nothing()
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads(listing.with_suffix(f".{rank}").read_text()) for rank in range(world_size)]
    return {name: [outcome[name] for outcome in outcomes] for name in jobs}


def assert_finished(outcomes):
    assert [outcome["code"] for outcome in outcomes] == [0] * len(outcomes), outcomes


def _await_other_ranks(listing):
    """So that the first job's timeouts do not count the time that a rank takes to start."""
    prefix = f"{listing}.ready-{os.environ['MASTER_PORT']}-"
    Path(prefix + os.environ["RANK"]).touch()
    wait_until(lambda: all(Path(f"{prefix}{rank}").exists() for rank in range(int(os.environ["WORLD_SIZE"]))), 300)


def _run_rank(listing):
    with heavy_imports():
        from tests.support import garbage, runs, unflushed  # noqa: F401
        from tests.support.leftovers import snapshot

        import_training_libraries()
    _await_other_ranks(listing)

    outcomes = {}
    for name, words in json.loads(listing.read_text()).items():
        fault = next((word.removeprefix("fault=") for word in words if word.startswith("fault=")), "")
        config = next((word.removeprefix("config=") for word in words if word.startswith("config=")), runs.NOISY)
        overrides = [word for word in words if not word.startswith(("fault=", "config="))]
        before, began = snapshot(), time.time()
        try:
            outcome = {
                "code": 0,
                "result": runs.train(listing.parent / name.partition("#")[0], *overrides, fault=fault, config=config),
            }
        except (framework.LockstepError, framework.Interrupted) as error:
            outcome = {"code": error.exit_code, "error": str(error)}
            print(name, error.failure.traceback if error.failure else "", error)
        if outcome["code"]:
            gc.collect()  # The traceback kept the run's objects, as a debugger needs it to.
        left = {key: repr(value) for key, value in snapshot().items() if value != before[key]}
        outcomes[name] = outcome | {"seconds": time.time() - began, "times": [began, time.time()], "left": left}
        outcomes[name]["pid"] = os.getpid()
        garbage.freeze_new_imports()
    listing.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
