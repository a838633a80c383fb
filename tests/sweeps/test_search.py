"""Samplers and pruners, against Optuna's own loop."""

import json
import math
import signal
import statistics
from pathlib import Path

import optuna
import pytest

import framework
from framework.cli import lockstep
from framework.sweeps import states
from framework.sweeps.algorithms import build, read_algorithm
from framework.sweeps.executors.local import Runner
from framework.sweeps.ledger import SweepFolder
from framework.sweeps.pruning import Pruner
from framework.utils.files import read_json, write_json
from tests.support import runs
from tests.support.processes import wait_until

STEPS = 9
SPACE = {"optimizer.lr": framework.LogUniform(1e-4, 1), "model.hidden": [16, 32, 64]}


def score(values, step):
    """Best at a rate of 0.01. Curves cross, since a larger model starts worse."""
    distance = abs(math.log10(values["optimizer.lr"]) + 2)
    return (
        distance + values["model.hidden"] / 32 / step + values.get("training.seed", 0) + values.get("dataset.fold", 0)
    )


@pytest.fixture
def instant_trials(monkeypatch):
    """Each trial writes what a run would, and asks its real pruner. Returns the names of those that were started."""
    started = []

    def run(self, trials, more=list):
        waiting = list(trials)
        while waiting := waiting or list(more()):
            (trial, _), state = waiting.pop(0), "finished"
            started.append(trial.name)
            folder, spec = self._folder.run(trial), read_json(self._folder.job_spec(trial))["config"]["pruner"]
            pruner = spec and Pruner(spec["folder"], spec["trial"], spec["algorithm"])
            folder.root.mkdir(parents=True)
            for step in range(1, STEPS + 1):
                loss = score(trial.values, step)
                with folder.metrics.open("a") as file:
                    print(json.dumps({"update": 10 * step, "split": "val", "loss": loss}), file=file)
                if pruner and step < STEPS and pruner():
                    state = "pruned"
                    break
            if state == "finished":
                write_json(folder.result, {"val": {"loss": loss}, "test": {"loss": -loss}})
            write_json(folder.status, {"state": state, "update": 10 * step})
            with self._folder.editing() as ledger:
                states.refresh(ledger, self._folder)
        self.close()

    monkeypatch.setattr(Runner, "run", run)
    return started


def sweep(folder, grid=SPACE, **options):
    rows = framework.sweep("digits", grid, metric="loss", folder=folder, argv=[], **options)
    return rows, SweepFolder(folder).read().trials


@pytest.mark.parametrize(
    "pruner", ["median,n_startup_trials=2", "halving,reduction_factor=2", f"hyperband,max_resource={STEPS}"]
)
def test_trials_are_pruned_where_optunas_own_loop_prunes_them(instant_trials, pruner):
    rows, trials = sweep("sweep", draws=14, sampler="random", pruner=pruner)
    study = optuna.create_study(study_name="lockstep", pruner=build("pruner", read_algorithm("pruner", pruner)))
    expected = []
    for trial in trials:
        theirs = study.ask()
        for step in range(1, STEPS + 1):
            theirs.report(loss := score(trial.values, step), step)
            if theirs.should_prune() and step < STEPS:
                break
        study.tell(theirs, *([loss] if step == STEPS else [None, optuna.trial.TrialState.PRUNED]))
        expected.append(("finished" if step == STEPS else "pruned", 10 * step))
    assert [(trial.state, runs.status(f"sweep/trials/{trial.name}")["update"]) for trial in trials] == expected
    assert 1 < sum(row["final"] for row in rows) < 13
    assert [row["final"] for row in rows] == sorted((row["final"] for row in rows), reverse=True)


def test_a_search_learns_from_val_and_goes_on_as_if_it_had_not_stopped(instant_trials):
    options = {"sampler": "tpe,n_startup_trials=5"}
    rows, whole = sweep("whole", draws=32, **options)
    # A random draw is a factor of ten from the best rate, in the median. By test, the ends would be best.
    assert statistics.median(abs(math.log10(trial.values["optimizer.lr"]) + 2) for trial in whole[-16:]) < 0.8
    assert rows[0]["mean"]["val/loss"] == min(score(trial.values, STEPS) for trial in whole)
    instant_trials.clear()
    for draws in (7, 7, 12):
        _, parts = sweep("parts", draws=draws, **options)
    assert [trial.values for trial in parts] == [trial.values for trial in whole[:12]]
    assert instant_trials == [trial.name for trial in parts]


def test_a_setting_that_is_drawn_again_is_not_run_again(instant_trials):
    sweep("sweep", {"optimizer.lr": [0.1, 0.01], "model.hidden": 16}, draws=12, sampler="random")
    assert instant_trials == ["001", "002"]


def test_folds_and_seeds_are_averaged_and_a_pruned_one_takes_its_setting_out(instant_trials):
    grid = {"optimizer.lr": [0.01, 1.0], "model.hidden": 32, "dataset.folds": 3, "dataset.fold": range(3)}
    (best, worst), trials = sweep("sweep", grid, seeds=2, pruner="median,n_startup_trials=1,n_warmup_steps=3")
    scores = [1 / STEPS + fold + seed for fold in range(3) for seed in range(2)]
    assert best["values"] == {"optimizer.lr": 0.01}
    assert [best["mean"]["val/loss"], best["std"]["val/loss"]] == pytest.approx(
        [statistics.fmean(scores), statistics.stdev(scores)]
    )
    assert [trial["fold"] for trial in best["trials"]] == [0, 0, 1, 1, 2, 2]
    assert (best["final"], worst["final"]) == (True, False)
    assert [runs.status(f"sweep/trials/{trial.name}")["update"] for trial in trials[6:]] == [30, 10, 10, 10, 10, 10]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sampler=tep", "--draws=3", "optimizer.lr=1,2"], "Did you mean 'tpe'"),
        (["--sampler=tpe", "optimizer.lr=1,2"], "say how many settings"),
        (["--sampler=tpe", "--draws=3"], "nothing is to be drawn"),
        (["--sampler=tpe", "--draws=3", "training.batch_size=interval(1,9)"], "should be a valid integer"),
        (["--sampler=tpe", "--draws=3", "model=mlp,convnte"], "Did you mean 'convnet'"),
        (["--pruner=median,n_startup=3"], "Did you mean 'n_startup_trials'"),
        (["dataset.fold=0,1"], "fold is set, and folds is not"),
        (["--pruner=hyperband"], "as in hyperband,max_resource=20"),
        (["--pruner=percentile"], "refused its arguments"),
        (["--pruner=median", "--metric=test/loss"], "is not NAME"),
    ],
)
def test_a_mistake_is_named_before_any_trial_runs(words, message, capsys):
    assert lockstep.main(["sweep", "config=digits", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("sweeps").exists()


@pytest.mark.slow
def test_a_killed_search_of_two_rank_trials_goes_on_and_prunes(start, warm, tmp_path):
    words = ["-m", f"config={runs.NOISY}", "optimizer.lr=tag(log,interval(1e-4,1e-1))", "launcher.nproc_per_node=2"]
    words += ["--sampler=tpe,seed=1", "--pruner=halving", "--draws=3", "--metric=loss", "--at-once=1", "--folder=sweep"]
    command = start(warm, *words)
    wait_until(lambda: "Trial 002 started" in command.output, explain=lambda: command.output)
    command.process.send_signal(signal.SIGKILL)
    command.assert_leaves_nothing(within=20)
    assert "pruned" in start(warm, *words).expect(0)
    first, *others = SweepFolder("sweep").read().trials
    assert (first.state, len(others), len(read_json(Path("sweep/trials/001/run.json"))["starts"])) == ("finished", 2, 1)
    run = next(Path("sweep/trials", trial.name) for trial in others if trial.state == "pruned")
    assert (runs.status(run)["update"], runs.checkpoints(run)) == (20, ["update-00000020"])
    assert {row["split"] for row in runs.history(run)} == {"train", "val"}
    framework.train(run)
    assert (runs.status(run)["state"], runs.status(run)["update"]) == ("finished", 50)
