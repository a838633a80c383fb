"""From grids and words to checked trials. Nothing here starts a process."""

import math

import pytest

import framework
from framework.cli import lockstep, train
from framework.sweeps.executors.slots import machine_slots
from framework.sweeps.executors.slurm_options import seconds_of
from framework.sweeps.grid import expand
from framework.sweeps.grid_parser import parse_arguments
from tests.support.runs import NOISY


@pytest.fixture
def dry_run(capsys, tmp_path):
    def run(code, *words):
        assert lockstep.main(["sweep", f"config={NOISY}", "--dry-run", *words]) == code
        assert not list(tmp_path.iterdir())
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return run


def test_lists_multiply_tied_keys_do_not_and_seeds_vary_fastest():
    trials = expand({"a": [1, 2], ("b", "c"): [(3, [4]), (5, [6])], "d": "text", "e": {"f": 1}}, [7, 8], None)
    assert [tuple(trial.values()) for trial in trials] == [
        (a, b, c, "text", {"f": 1}, seed) for a in (1, 2) for b, c in ((3, [4]), (5, [6])) for seed in (7, 8)
    ]


def test_draws_follow_their_law_and_more_of_them_keep_the_first():
    grid = {"a": framework.LogUniform(1e-5, 1e-1), "b": framework.Uniform(0, 1), "c": framework.Choice(["x", "y"])}
    trials = expand(grid | {"d": framework.Uniform(1, 3, integer=True)}, None, 3000)
    assert [{key: trial[key] for key in grid} for trial in trials[:5]] == expand(grid, None, 5)
    for key, middle in (("a", 1e-3), ("b", 0.5), ("c", "y")):
        assert sum(trial[key] < middle for trial in trials) == pytest.approx(1500, abs=90)
    assert [sum(trial["d"] == n for trial in trials) for n in (1, 2, 3)] == pytest.approx([1000] * 3, abs=90)
    assert all(1e-5 <= trial["a"] <= 1e-1 for trial in trials)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({key: range(100) for key in "abcdefgh"}, {}, "10,000,000,000,000,000 trials"),
        ({"a": range(10**30)}, {}, "10,000 at most"),
        ({"a": iter(int, 1)}, {}, "10,000 at most"),
        ({"a": []}, {}, "has no values"),
        ({("a", "b"): [(1, 2), (3,)]}, {}, r"\[3\] needs 2 values"),
        ({"a": [1], ("a", "b"): [(1, 2)]}, {}, "a is given twice"),
        ({"training.seed": [1]}, {"seeds": 2}, "once by `seeds`"),
        ({"a": framework.Uniform(0, 1)}, {}, "say how often"),
        ({"a": framework.LogUniform(0, 1)}, {"draws": 2}, "above zero"),
        ({"a": framework.Uniform(1, math.inf)}, {"draws": 2}, "needs two numbers"),
        ({"a": [1]}, {"draws": 2}, "nothing in the grid is random"),
        ({"env.save_dir": ["x"]}, {}, "cannot vary"),
    ],
)
def test_a_bad_grid_is_refused(grid, options, message):
    with pytest.raises(framework.ConfigError, match=message):
        framework.sweep(NOISY, grid, **options)


def test_hydras_grammar_for_sweeps():
    words = ["a=1,2.5,x", "b=range(1,6,2)", "+c=[1,2],[3]", "d=tag(log,interval(1e-3,1))", "e=int(interval(1,4))"]
    words += ["f,g=[1,x],[2,y]", "h=données,b c", "i='x,y'", "j=[1,2]", "k={x:1},null", "slurm.constraint=a|b,[c]"]
    found = parse_arguments(words)
    assert found.grid == {
        "a": [1, 2.5, "x"],
        "b": [1, 3, 5],
        "c": [[1, 2], [3]],
        "d": framework.LogUniform(1e-3, 1),
        "e": framework.Uniform(1, 4, integer=True),
        ("f", "g"): [[1, "x"], [2, "y"]],
        "h": ["données", "b c"],
        "k": [{"x": 1}, None],
    }
    assert [override.value for override in found.fixed] == ["x,y", [1, 2]]
    assert found.slurm == {"constraint": "a|b,[c]"}


def test_a_dry_run_prints_each_distinct_trial_and_the_batch_script(dry_run):
    words = ["slurm.nodes=2", "slurm.gpus_per_node=4", "slurm.task_per=worker", "slurm.time=2:00:00", "slurm.memory=8G"]
    words += ["slurm.partition=p", "slurm.account=a b", "slurm.constraint=x|y", "slurm.dependency=afterok:7"]
    words += ["slurm.extra.qos=$high", "slurm.extra.exclusive=true", "slurm.setup=module load cuda", "--at-once=3"]
    lines = dry_run(0, "optimizer.lr=1e-3,0.001,0.1", "--seeds=2", "training.device=auto", *words).splitlines()
    assert lines[:4] == [
        f"00{1 + 2 * row + seed}  optimizer.lr={rate} training.seed={seed}"
        for row, rate in enumerate((0.001, 0.1))
        for seed in (0, 1)
    ]
    flags = ["nodes=2", "gpus-per-node=4", "ntasks-per-node=4", "cpus-per-task=4", "time=2:00:00", "mem=8G", "requeue"]
    flags += ["partition=p", "account='a b'", "constraint='x|y'", "dependency=afterok:7", "qos='$high'", "exclusive"]
    assert {f"#SBATCH --{flag}" for flag in [*flags, "array=0-3%3", "signal=USR2@120"]} <= set(lines)
    assert "module load cuda" in lines
    assert lines[-1].startswith("Would start 4 of 4 trials")


def test_the_command_line_takes_the_place_of_a_scripts_values(capsys):
    grid = {"optimizer.lr": framework.Uniform(0, 1), ("model.norm", "model.dropout"): [(True, 0), (False, 0.5)]}
    framework.sweep(NOISY, grid, draws=9, seeds=9, argv=["optimizer.lr=0.5", "training.seed=3,4", "--dry-run"])
    assert "Would start 4 of 4" in capsys.readouterr().out
    with pytest.raises(framework.ConfigError, match=r"varies model\.norm and model\.dropout together"):
        framework.sweep(NOISY, grid, draws=9, argv=["model.dropout=0"])


def test_one_experiment_is_submitted_the_same_way(capsys):
    assert train.main([f"config={NOISY}", "slurm.time=4", "launcher.nproc_per_node=2", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert all(f"#SBATCH --{flag}\n" in output for flag in ("ntasks-per-node=1", "cpus-per-task=2", "signal=USR2@60"))
    assert "--array" not in output
    assert train.main([f"config={NOISY}", "slurm.time=4", "optimizer.lr=0,1"]) == 2
    assert "For a sweep, add -m" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dropout=0.1,high"], "not 'high'.\nThis was the trial model.dropout=high. None has been started."),
        (["optimizer.lrr=1,2"], "Did you mean 'lr'?"),
        (["optimizer=sgd,sdg"], "Did you mean 'sgd'?"),
        (["backend=single", "slurm.nodes=2"], "cannot run 2 workers"),
        (["training.device=auto", "slurm.gpus_per_node=4", "launcher.nproc_per_node=8"], "Each worker needs one GPU"),
        (["slurm.gpus_per_node=4"], "GPUs would idle"),
        (["slurm.extra.ntasks=3"], "Tasks follow from slurm.nodes"),
        (["slurm.extra.gres=gpu:a100:2,tmp:9", "launcher.nproc_per_node=4"], "the job has 2 GPUs a node"),
        (["slurm.partiton=x"], "Did you mean 'partition'?"),
        (["slurm.time=2h"], "should be minutes, HOURS:MM:SS"),
        (["slurm.account=a\nrm x"], "should be one line"),
        (["slurm.nodes=1", "--folder=100%j"], "SLURM would misread"),
        (["launcher=elastic", "launcher.max_nodes=2"], "starts its trials itself"),
        (["env.data_dir=${now:%S}"], "could not be continued"),
        (["--metric=acuracy"], "Did you mean 'accuracy'?"),
        (["--cancel"], "not allowed with argument --dry-run"),
        (["optimizer=glob(*)"], "List the options"),
        (["training.seed=range(100000000000)"], "10,000 at most"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(dry_run, words, message):
    assert message in dry_run(2, *words)


def test_a_sweep_that_srun_has_started_twice_is_refused(dry_run, monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "Start it once, without srun" in dry_run(2)


def test_tasks_and_gpus_that_do_not_match_are_refused_before_the_data_is_prepared(monkeypatch, tmp_path):
    step = {"STEP_NUM_TASKS": 4, "STEP_ID": 0, "PROCID": 1, "LOCALID": 1, "GPUS_ON_NODE": 2}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(framework.ConfigError, match=r"4 workers on a node with 2 GPUs\. Use --ntasks-per-node=2"):
        framework.train(NOISY, ["training.device=auto"])


def test_each_slot_has_devices_and_cores_of_its_own():
    def shares(*arguments):
        return [(slot.variables.get("CUDA_VISIBLE_DEVICES"), slot.cores) for slot in machine_slots(*arguments)]

    assert shares(2, 9, None, range(4), ["4", "5", "6", "7", "9"]) == [("4,5", [0, 1]), ("6,7", [2, 3])]
    assert shares(1, 9, None, [3, 5], []) == [(None, [3]), (None, [5])]
    assert shares(1, 2, None, range(6), []) == [(None, [0, 1, 2]), (None, [3, 4, 5])]
    assert shares(4, 9, None, [0, 1], []) == [(None, [0, 1])]
    assert shares(1, 9, 3, [0, 1], ["0"]) == [("0", [0]), ("0", [1]), ("0", [0])]


def test_slurms_spellings_of_a_time():
    spellings = ["90", "90:30", "1:30:00", "2-3", "2-3:04", "2-3:04:05"]
    assert [seconds_of(text) for text in spellings] == [5400, 5430, 5400, 183600, 183840, 183845]
