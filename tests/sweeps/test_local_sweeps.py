"""Sweeps on this machine, with real processes."""

import json
import shutil
import signal

import pytest

import framework
from framework.cli import lockstep
from tests.support import runs
from tests.support.launches import await_update
from tests.support.processes import TRAIN

SCRIPT = """
import framework

framework.sweep(
    "lab/configs/noisy.yaml",
    {("optimizer.lr", "model.flaw"): [(0.1, None), (0.2, "raises"), (0.3, None), (0.4, None)]},
    overrides={"training.max_updates": 12},
)
"""


def ledger_states(folder):
    return [trial["state"] for trial in json.loads((folder / "sweep.json").read_text())["trials"]]


def test_each_rank_of_a_trial_has_its_value_and_no_worker_starts_a_sweep(start, tmp_path):
    words = [f"config={runs.NOISY}", "optimizer.lr=0.1,0.2", "launcher.nproc_per_node=2", "training.max_updates=3"]
    command = start(TRAIN, "-m", *words, "--at-once=2", env={"LAB_EVENTS": runs.events_folder(tmp_path / "all")})
    command.expect(0)
    command.assert_leaves_nothing()
    statuses = [runs.status(path.parent) for path in tmp_path.rglob("status.json")]
    assert [(status["state"], status["world_size"]) for status in statuses] == [("finished", 2)] * 2
    seen = {(event["lr"], event["rank"], event["pid"]) for event in runs.events(tmp_path / "all", "update")}
    assert sorted(item[:2] for item in seen) == [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]


@pytest.mark.slow
def test_a_script_survives_a_failed_trial_and_continues_with_what_is_new(start, warm, tmp_path):
    shutil.copytree(runs.LAB, tmp_path / "lab")
    (tmp_path / "grid.py").write_text(SCRIPT)
    folder = tmp_path / "sweeps" / "grid"

    def run(code, *words):
        return start(warm.python, "grid.py", *words).expect(code)

    output = run(1)
    assert "002 failed: rank 0 on" in output
    assert "at update 3: RuntimeError: this [trial] is doomed" in output
    assert "Traceback" not in output
    assert ledger_states(folder) == ["finished", "failed", "finished", "finished"]
    assert "No trial is left to start" in run(1)

    parts = tmp_path / "lab" / "parts.py"
    parts.write_text(parts.read_text().replace("self.passes == 9", "False"))
    (tmp_path / "grid.py").write_text(SCRIPT.replace("(0.4, None)", "(0.4, None), (0.5, None)"))
    output = run(0, "--retry-failed")
    assert "Running 2 of 5 trials" in output
    assert "come from 2 versions" in output
    assert ledger_states(folder) == ["finished"] * 5
    starts = [len(json.loads(path.read_text())["starts"]) for path in sorted(folder.glob("trials/*/run.json"))]
    assert starts == [1, 2, 1, 1, 1]


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_stopped_sweep_saves_and_leaves_nothing(start, warm, tmp_path, capsys, how):
    words = [f"config={runs.NOISY}", "--seeds=2", "--at-once=1", "training.max_updates=1000000", "--folder=sweep"]
    command = start(warm, "-m", *words, env={"LAB_EVENTS": runs.events_folder(tmp_path / "all")})
    await_update(tmp_path / "all", 3, command)
    assert lockstep.main(["sweep", *words]) == 0
    assert "No trial is left to start" in capsys.readouterr().out
    if how == "cancel":
        assert lockstep.main(["sweep", "--cancel", "--folder=sweep"]) == 0
    else:
        command.process.send_signal(signal.SIGKILL)
    command.expect(143 if how == "cancel" else -9)
    command.assert_leaves_nothing(within=15)
    run = tmp_path / "sweep" / "trials" / "001"
    assert runs.checkpoints(run)[-1] == f"update-{runs.status(run)['update']:08}"
    assert lockstep.main(["status", "sweep"]) == lockstep.main(["sweep", *words, "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "1 interrupted, 1 cancelled, in" in output
    assert "Would start 2 of 2 trials" in output


@pytest.mark.slow
def test_a_sweep_that_has_moved_with_its_project_continues_and_its_trials_open(start, tmp_path):
    shutil.copytree(runs.LAB, tmp_path / "here" / "lab")
    words = ["-m", "config=lab/configs/noisy.yaml", "--seeds=2", "--at-once=1", "training.max_updates=8"]
    start(TRAIN, *words, folder=tmp_path / "here", env={"LAB_FAULT": "TERM:*:train:4"}).expect(1)
    home = (tmp_path / "here").rename(tmp_path / "there")
    first = home / "sweeps" / "noisy" / "trials" / "001"
    parts = home / "lab" / "parts.py"
    parts.write_text(parts.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    assert "Running 2 of 2 trials" in start(TRAIN, *words, folder=home).expect(0)
    assert "Continuing from update 4" in (first / "logs" / "rank0.log").read_text()
    whole = runs.train(tmp_path / "whole", "training.max_updates=8")
    assert runs.gap(first, tmp_path / "whole") < 1e-5
    first = (home / "sweeps").rename(tmp_path / "archive") / "noisy" / "trials" / "001"
    assert framework.train(first, ["run_type=val"])["val"] == pytest.approx(whole["val"], abs=1e-5)
    assert "Tanh" in repr(framework.load_model(first, trust=True).module)
