"""Sweeps on a real two-node SLURM, which has no sacct."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from framework.cli import lockstep
from tests.support import runs
from tests.support.processes import TRAIN, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

NOTE = """it's "a b" $HOME `id` \\ é; %j"""
SLOW_AT_FIRST = '[ -n "$SLURM_RESTART_COUNT" ] || [ "$SLURM_ARRAY_TASK_ID" -gt 1 ] || export LAB_PACE=0.7'
SCRIPT = f"""
import framework

framework.sweep(
    "lab/configs/noisy.yaml",
    {{"optimizer.lr": [0.1, 0.05]}},
    seeds=2,
    overrides={{
        "dataset": {{"_target_": "lab.parts.Cached", "note": {NOTE!r}}},
        "callbacks.pace": {{"_target_": "lab.parts.Pace", "seconds": 0}},
        "launcher.nproc_per_node": 2,
        "env.data_dir": "data",
    }},
    slurm={{"nodes": 2, "time": 10, "memory": "1G", "setup": [{SLOW_AT_FIRST!r}],
           "extra": {{"comment": {NOTE.replace(chr(92), "")!r}}}}},
)
"""


@pytest.fixture
def slurm(cluster, monkeypatch, tmp_path):
    """Puts the cluster's clients on the path, and calls them."""
    monkeypatch.setenv("PATH", f"{cluster.client('srun').parent}:{os.environ['PATH']}")
    monkeypatch.setenv("LAB_EVENTS", str(runs.events_folder(tmp_path / "all")))

    def call(*words):
        return subprocess.run(words, check=True, capture_output=True, text=True, timeout=30).stdout

    yield call
    call("scancel", "--user=root")
    wait_until(lambda: not call("squeue", "--noheader"), 60)


def trials(folder):
    return json.loads((folder / "sweep.json").read_text())["trials"]


def starts(run):
    return len(json.loads((run / "run.json").read_text())["starts"])


def await_training(run):
    wait_until(lambda: (run / "metrics.jsonl").exists() and runs.history(run), 240)


def test_four_two_node_trials_share_their_data_and_survive_preemption_and_an_edit(slurm, start, tmp_path, one_process):
    home = tmp_path / "my 'lab' $x"
    shutil.copytree(runs.LAB, home / "lab")
    (home / "grid.py").write_text(SCRIPT)
    folder = home / "sweeps" / "grid"
    assert "Submitted 4 of 4 trials" in start(sys.executable, "grid.py", folder=home).expect(0)
    jobs = [trial["slurm_job"] for trial in trials(folder)]
    assert jobs == [f"{jobs[0].partition('_')[0]}_{number}" for number in range(4)]
    assert NOTE.replace("\\", "") in slurm("scontrol", "show", "job", jobs[0])
    parts = home / "lab" / "parts.py"
    parts.write_text(parts.read_text().replace("nn.Tanh()", "nn.ReLU()"))

    # What SLURM does at a preemption, and what it does before the time limit.
    first, second = folder / "trials" / "001", folder / "trials" / "002"
    await_training(first)
    slurm("scontrol", "requeue", jobs[0])
    await_training(second)
    slurm("scancel", "--signal=USR2", slurm("squeue", "--noheader", "--format=%A", f"--job={jobs[1]}").strip() + ".0")
    output = start(sys.executable, "grid.py", "--wait", folder=home).expect(0, deadline=400)
    assert "No trial is left to start" in output
    assert "4 finished, in" in output

    assert [starts(folder / "trials" / trial["name"]) for trial in trials(folder)] == [2, 2, 1, 1]
    assert all(runs.status(run)["world_size"] == 4 for run in (folder / "trials").iterdir())
    assert all("Continuing from update" in (run / "logs" / "rank0.log").read_text() for run in (first, second))
    assert len(runs.events(tmp_path / "all", "really prepared")) == 1
    assert {event["text"] for event in runs.events(tmp_path / "all", "note")} == {NOTE}
    assert {event["host"] for event in runs.events(tmp_path / "all", "update")} == {"node1", "node2"}
    runs.train(tmp_path / "seed 1", "training.seed=1")
    assert max(runs.gap(first, one_process), runs.gap(second, tmp_path / "seed 1")) < 1e-5


def test_a_trial_that_raises_is_not_requeued_and_stops_no_other(slurm, tmp_path, capsys):
    words = [
        "sweep",
        f"config={runs.NOISY}",
        "training.max_updates=5",
        "slurm.nodes=1",
        "--folder=sweep",
        "--at-once=2",
    ]
    words += ["optimizer.lr,model.flaw=[0.1,null],[0.2,raises],[0.3,null],[0.4,null]"]
    assert lockstep.main([*words, "--wait"]) == 1
    assert re.search(r"002 failed: rank 0 on node. failed at update 3: .* is doomed", capsys.readouterr().out)
    wait_until(lambda: not slurm("squeue", "--noheader"), 60)
    recorded = trials(tmp_path / "sweep")
    assert [trial["state"] for trial in recorded] == ["finished", "failed", "finished", "finished"]
    shown = [slurm("scontrol", "show", "job", trial["slurm_job"]) for trial in recorded]
    assert [re.search(r"JobState=(\w+)", text)[1] for text in shown] == [
        "COMPLETED",
        "FAILED",
        "COMPLETED",
        "COMPLETED",
    ]
    assert all("Restarts=0" in text for text in shown)
    assert "ArrayTaskThrottle=2" in shown[0]
    assert lockstep.main(words) == 1
    assert (trials(tmp_path / "sweep"), slurm("squeue", "--noheader")) == (recorded, "")


def test_requeues_are_bounded(slurm, tmp_path, capsys):
    words = [f"config={runs.NOISY}", "training.max_minutes=0.001", "launcher.nproc_per_node=2", "slurm.task_per=worker"]
    assert lockstep.main(["sweep", *words, "slurm.max_requeues=1", "--folder=sweep", "--wait"]) == 1
    assert "001 interrupted: slurm.max_requeues (1) is used up" in capsys.readouterr().out
    assert starts(tmp_path / "sweep" / "trials" / "001") == 2
    assert runs.status(tmp_path / "sweep" / "trials" / "001")["world_size"] == 2


def test_cancel_stops_this_sweeps_jobs_alone_and_a_cap_holds_across_starts(slurm, tmp_path, capsys):
    words = ["sweep", f"config={runs.NOISY}", "training.max_updates=1000000", "slurm.nodes=1", "--at-once=1"]
    assert lockstep.main([*words, "--folder=other", "slurm.extra.hold=true"]) == 0
    assert lockstep.main([*words, "--folder=own"]) == lockstep.main([*words, "--folder=own", "--seeds=3"]) == 0
    assert "Submitted 2 of 3 trials" in capsys.readouterr().out
    run = tmp_path / "own" / "trials" / "001"
    await_training(run)
    assert lockstep.main(["status", "own"]) == 0
    assert "002, 003 queued: Dependency" in capsys.readouterr().out
    assert lockstep.main(["sweep", "--cancel", "--folder=own"]) == 0
    other = trials(tmp_path / "other")[0]["slurm_job"]
    wait_until(lambda: slurm("squeue", "--noheader", "--format=%i").split() == [other], 60)
    assert lockstep.main(["status", "own"]) == 0
    assert "1 interrupted, 2 cancelled" in capsys.readouterr().out
    assert runs.checkpoints(run)[-1] == f"update-{runs.status(run)['update']:08}"
    assert lockstep.main([*words, "--folder=refused", "slurm.partition=nowhere"]) == 2
    assert "invalid partition" in capsys.readouterr().err


def test_without_srun_a_run_is_refused_and_a_sweep_uses_the_whole_allocation(slurm, start, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/bash\n"$@"; echo "exit $?"\n"$@" -m --seeds=2\n')
    sbatch = ["sbatch", "--wait", "--nodes=2", "--ntasks-per-node=2", "--output=job.log", script]
    start(*sbatch, TRAIN, f"config={runs.NOISY}", "training.max_updates=3").expect(0)
    output = (tmp_path / "job.log").read_text()
    assert re.match(r"Error: This job has 2 nodes, and without srun .*\nStart it with `srun .*\nexit 2\n", output)
    assert "2 finished" in output
    assert {event["host"] for event in runs.events(tmp_path / "all", "update")} == {"node1", "node2"}


def test_what_the_user_typed_outranks_the_sites_variables(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")
    monkeypatch.setenv("SBATCH_ACCOUNT", "site")
    words = ["sweep", f"config={runs.NOISY}", "slurm.partition=debug", "slurm.extra.hold=true"]
    assert lockstep.main([*words, "--folder=typed", "slurm.account=mine"]) == 0
    assert lockstep.main([*words, "--folder=left"]) == 0
    assert sorted(slurm("squeue", "--noheader", "--format=%a").split()) == ["mine", "site"]


# The limit needs SLURM's accounting database. This stands in front of the real sbatch, and refuses in its words.
LIMITED = """#!/bin/bash
last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
(($(squeue --noheader --array | wc -l) + ${last:-0} + 1 <= LIMIT)) && exec SBATCH "$@"
echo "sbatch: error: AssocMaxSubmitJobLimit" >&2
exit 1
"""


def test_more_trials_than_a_user_may_queue_are_submitted_in_turns(slurm, cluster, start, tmp_path, monkeypatch, capsys):
    (tmp_path / "sbatch").write_text(LIMITED.replace("SBATCH", str(cluster.client("sbatch"))))
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = [f"config={runs.NOISY}", "--seeds=5", "slurm.extra.hold=true", "--folder=sweep"]
    monkeypatch.setenv("LIMIT", "0")
    assert lockstep.main(["sweep", *words]) == 2
    assert "AssocMaxSubmitJobLimit" in capsys.readouterr().err
    command = start(TRAIN, "-m", *words, env={"LIMIT": 2})

    def jobs():
        return [trial["slurm_job"] for trial in trials(tmp_path / "sweep") if trial["slurm_job"]]

    wait_until(lambda: "submits the other 3" in command.output, explain=lambda: command.output)
    assert lockstep.main(["sweep", *words]) == 0
    assert "No trial is left to start" in capsys.readouterr().out
    slurm("scancel", *jobs())
    wait_until(lambda: len(jobs()) == 4, explain=lambda: command.output)
    assert lockstep.main(["sweep", "--cancel", "--folder=sweep"]) == 0
    assert "1 trials are not submitted; the same command goes on" in command.expect(143)
    wait_until(lambda: not slurm("squeue", "--noheader"), 60)
    assert len(list((tmp_path / "sweep" / "slurm").glob("batch-*"))) == len({job.partition("_")[0] for job in jobs()})


def test_a_killed_search_goes_on_and_runs_no_trial_again(slurm, start, tmp_path):
    words = ["-m", f"config={runs.NOISY}", "optimizer.lr=tag(log,interval(1e-4,1e-1))", "slurm.memory=1G", "--wait"]
    words += ["--sampler=tpe,seed=1", "--pruner=halving", "--draws=3", "--metric=loss", "--at-once=1", "--folder=sweep"]
    command = start(TRAIN, *words)
    wait_until(lambda: "Trial 002 is SLURM job" in command.output, 300, lambda: command.output)
    command.process.kill()
    assert "2 of 3 draws are made" in start(TRAIN, *words).expect(0, deadline=300)
    made = trials(tmp_path / "sweep")
    assert (made[0]["state"], {trial["state"] for trial in made}) == ("finished", {"finished", "pruned"})
    assert [starts(tmp_path / "sweep" / "trials" / trial["name"]) for trial in made] == [1, 1, 1]
