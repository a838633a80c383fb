"""`training.micro_batch_size: auto`. The memory limits are real ones, on the process's address space."""

import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import framework
from framework.cli import lockstep
from framework.factory.memory_budget import Budget
from framework.run import micro_batches
from framework.run.micro_batches import _largest_fitting
from framework.utils import cgroups
from tests.support import runs
from tests.support.processes import Command
from tests.support.ranks import assert_finished, run_jobs

HUNGRY = str(runs.LAB / "configs" / "hungry.yaml")
KEY = "training.micro_batch_size"
SMALL = ["model.width=2", "training.batch_size=12", "training.max_updates=8"]
NOISY = [*SMALL, "model.dropout=0.3", "model.norm=true", "dataset.size=60"]
ONE = ["training.max_updates=1"]
IN_BATCH = "losses={in_batch:{_target_:lab.hungry.InBatch}}"
STOP = "TERM:*:train:1"


def limited(room_mb, kind="Single"):
    return f"backend={{_target_:lab.hungry.Limited{kind},room_mb:{room_mb}}}"


def train(folder, *words, **options):
    return runs.train(folder, *words, config=HUNGRY, **options)


def stop_early(folder, *words):
    with pytest.raises(framework.Interrupted):
        train(folder, *words, fault=STOP)


def size_of(folder):
    return yaml.safe_load((Path(folder) / "config.yaml").read_text())["training"]["micro_batch_size"]


@pytest.mark.slow
def test_under_a_memory_limit_it_finishes_with_the_weights_of_that_size_by_hand():
    words = [limited(400), "model.dropout=0.3", "model.norm=true"]
    with pytest.raises(framework.LockstepError, match=f"ran out of memory(.|\n)*Set {KEY}=32") as caught:
        train("whole", *words, f"{KEY}=64")
    assert caught.value.exit_code == 2
    del caught
    train("auto", *words)
    assert 12 < size_of("auto") < 32
    train("by-hand", *words, f"{KEY}={size_of('auto')}")
    assert runs.gap("auto", "by-hand") == 0


@pytest.mark.parametrize(
    "words",
    [["dataset.longest=8"], ["dataset.longest=8", "dataset.tells_lengths=true"], ["dataset.longest_in_val=16"]],
)
def test_the_longest_sample_of_any_split_decides(words):
    train("run", limited(300), "model.width=16384", "dataset.size=16", "training.batch_size=16", *ONE, *words)
    assert size_of("run") <= 8


def test_a_cgroups_limit_and_the_optimizers_state_count(tmp_path, monkeypatch):
    for name, text in {"max": 500 * 2**20, "current": 400 * 2**20, "stat": f"active_file {200 * 2**20}"}.items():
        (tmp_path / f"memory.{name}").write_text(str(text))
    Path("groups").write_text("0::/\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", Path("groups"))
    words = ["model.width=16384", "model.ballast=10000000", "training.max_updates=1"]
    train("sgd", *words, "optimizer.momentum=0")
    train("adam", *words, "optimizer={_target_:torch.optim.Adam}")
    assert (size_of("sgd"), size_of("adam")) == (32, 22)


def test_verify_takes_the_size_that_auto_chooses_and_still_finds_a_mean_loss(capsys):
    words = [f"{KEY}=auto", "model.dropout=0", "losses.cross_entropy._target_=lab.parts.MeanLoss"]
    assert lockstep.main(["verify", "--updates=2", f"config={runs.NOISY}", *words]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "FAULT: 1 micro-batch against 2, first at update 1 Likely cause: a loss returns a mean" in output


def test_a_sweeps_trials_leave_each_other_their_share(monkeypatch):
    monkeypatch.setenv(cgroups.RUNS_SIDE_BY_SIDE, str(psutil.virtual_memory().total // 2**27))
    train("run", "model.width=16384", "training.max_updates=1")
    assert size_of("run") < 64


def test_where_one_sample_does_not_fit_the_error_names_the_remedies():
    with pytest.raises(framework.ConfigError, match=r"one sample does not fit(.|\n)*checkpointing.*LoRA.*fsdp"):
        train("run", limited(200), "model.width=4000000")


def test_a_model_that_does_not_fit_is_not_blamed_on_the_micro_batch():
    with pytest.raises(framework.LockstepError, match=r"ran out of memory before any pass(.|\n)*meta_init") as caught:
        train("run", "model.habit='too large'")
    assert caught.value.exit_code == 2
    assert KEY not in str(caught.value)


def test_the_trial_leaves_no_trace_in_a_model_or_a_dataset_that_remembers():
    words = [*SMALL[1:], "model={_target_:lab.hungry.Remembering}", "dataset.counts=true", "dataset.size=60"]
    train("auto", *words)
    train("by-hand", *words, f"{KEY}=12")
    assert size_of("auto") == 12
    assert runs.gap("auto", "by-hand") == 0


@pytest.mark.slow
def test_on_a_smaller_device_only_a_run_without_noise_chooses_again():
    words = ["model.width=16384"]
    stop_early("plain", *words, "model.habit=logs")
    train("plain", *words, "model.habit=logs", limited(150))
    assert size_of("plain") < 64
    for number, noise in enumerate(["model.dropout=0.1", "model.habit=draws", "model.habit=centres"]):
        stop_early(run := f"noisy{number}", *words, noise)
        with pytest.raises(framework.ConfigError, match=f"{KEY}: the run began with micro-batches of 64") as caught:
            train(run, *words, noise, limited(150))
        assert size_of(run) == 64
    remedy = str(caught.value).partition("train config=")[2].split()
    runs.train(run, *remedy[1:], limited(150), config=remedy[0])
    assert runs.status(run)["state"] == "finished"


def test_an_evaluation_takes_a_smaller_size_and_leaves_the_runs_own():
    words = ["dataset.size=8", "dataset.longest_in_val=8", "training.batch_size=8", "training.max_updates=1"]
    trained = train("run", *words)
    scored = train("run", *words, "run_type=val", limited(250))
    assert scored["val"]["loss"] == pytest.approx(trained["val"]["loss"], rel=1e-5)
    assert size_of("run") == 8


@pytest.mark.slow
def test_the_trial_of_an_evaluation_does_not_import_the_compiler(tmp_path):
    train(run := tmp_path / "run", *SMALL)
    code = (
        "import sys, framework; framework.train(sys.argv[1], ['run_type=val']); print('torch._dynamo' in sys.modules)"
    )
    output = Command([sys.executable, "-c", code, run / "config.yaml"], tmp_path).expect(0, 120)
    assert output.split()[-1] == "False"
    assert "A micro-batch of 12 takes" in runs.log_of(run)


@pytest.mark.slow
def test_batch_norm_over_positions_takes_a_lone_sample():
    words = ["model.norm=spatial", "dataset.size=3", "training.batch_size=2"]
    train("run", *words, *ONE, "model.width=1300000", limited(400))
    assert size_of("run") == 1


def test_a_batch_size_beyond_the_data_is_tried_only_with_as_many_samples_as_there_are():
    train("run", "model.width=2", f"training.batch_size={10**9}", *ONE)
    assert size_of("run") == 10**9
    assert max(map(int, re.findall(r"A micro-batch of (\d+) takes", runs.log_of("run")))) == 64


def test_under_deterministic_a_batch_has_eight_pieces_and_batch_norm_gets_no_lone_sample():
    words = ["model.width=2", "training.deterministic=true"]
    train("plain", *words)
    train("norm", *words, "model.norm=true", "dataset.size=81")  # The last batch has 17.
    assert (size_of("plain"), size_of("norm")) == (8, 10)
    assert "BatchNorm normalises over micro-batches of 10, not the batch of 64" in runs.log_of("norm")
    scored = train("scored", *words, "run_type=val", "checkpoint.init_from=plain")
    assert size_of(scored.save_dir) == 8


def test_a_loss_that_compares_samples_keeps_its_batch_or_exits_with_the_key():
    words = [IN_BATCH, "model.dropout=0.3", "model.norm=true", "dataset.longest=3"]
    train("exact", *words, "model.width=2", "training.deterministic=true")
    assert size_of("exact") == 64
    with pytest.raises(framework.ConfigError, match=rf"in_batch changes(.|\n)*64 samples do not fit(.|\n)*{KEY}=\d"):
        train("tight", *words, "model.width=16384", limited(150))


def test_random_draws_and_padding_are_not_taken_for_a_comparison():
    words = ["model.width=2", "model.habit=draws", "dataset.size=21", "dataset.longest=3", "training.batch_size=16"]
    train("run", *words, *ONE, "training.deterministic=true")
    assert size_of("run") == 2


def test_a_backend_that_shards_after_the_trial_is_not_refused_for_it(monkeypatch):
    monkeypatch.setattr(micro_batches, "memory_budget", lambda *_: Budget(0, 1, False))
    train("run", *SMALL, "backend={_target_:lab.hungry.ShardsLater}")
    assert size_of("run") == 1


@pytest.mark.parametrize(
    ("fixed", "each", "expected"), [(0, 1, 32), (70, 1, 16), (90, 0, 32), (0, 60, 1), (0, 101, None)]
)
def test_the_search_never_tries_much_more_than_fits(fixed, each, expected):
    tried = []

    def peak(size):
        tried.append(size)
        return fixed + each * size

    assert _largest_fitting([1, 2, 4, 8, 16, 32], peak, 100, quick=0) == expected
    assert max(tried) <= max(2, expected or 0)


@pytest.mark.slow
def test_an_elastic_job_has_work_for_its_largest_size():
    train("run", *SMALL, "launcher=elastic", "launcher.max_nodes=3", "launcher.nproc_per_node=1")
    assert size_of("run") == 4


@pytest.mark.slow
@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    noisy = [f"config={HUNGRY}", "model.dropout=0.3", "model.norm=true"]
    jobs = {}
    for kind in ("DDP", "FSDP"):
        jobs[f"auto-{kind}"] = [*noisy, limited(400, kind)]
        jobs[f"by-hand-{kind}"] = [*noisy, limited(400, kind), f"{KEY}=16"]
    jobs["whole"] = [*noisy, limited(400, "DDP"), f"{KEY}=64"]
    small = [f"config={HUNGRY}", *SMALL, "model.habit='small second GPU'"]
    jobs["apart-ddp"] = [*small, "model.width=2"]
    jobs["apart-fsdp"] = [*small, "backend=fsdp"]
    stop_early(tmp_path / "idle", *NOISY)
    stop_early(tmp_path / "busy", *SMALL)
    jobs |= {"idle": [f"config={HUNGRY}", *NOISY], "busy": [f"config={HUNGRY}", *SMALL]}
    outcomes = run_jobs(tmp_path, 2, jobs, deadline=240)

    for kind in ("DDP", "FSDP"):
        assert_finished(outcomes[f"auto-{kind}"] + outcomes[f"by-hand-{kind}"])
        assert size_of(tmp_path / f"auto-{kind}") == 16
        assert runs.gap(tmp_path / f"auto-{kind}", tmp_path / f"by-hand-{kind}") == 0
    for name in ("whole", "apart-fsdp"):
        assert all(own["code"] == 2 and KEY in own["error"] for own in outcomes[name]), outcomes[name]
    assert_finished(outcomes["apart-ddp"] + outcomes["idle"] + outcomes["busy"])
    assert [size_of(tmp_path / name) for name in ("apart-ddp", "idle", "busy")] == [3, 12, 6]
    assert f"{KEY}=6 checkpoint.resume=force" in runs.log_of(tmp_path / "idle").partition("1 of 2 workers will idle")[2]
    for name, words in {"idle": NOISY, "busy": SMALL}.items():
        train(tmp_path / f"{name}-unbroken", *words)
        assert runs.gap(tmp_path / name, tmp_path / f"{name}-unbroken") < 1e-5


@pytest.mark.slow
@pytest.mark.ranks
def test_failed_trials_full_batches_and_compared_samples_on_two_ranks(tmp_path):
    small, jobs = [f"config={HUNGRY}", *SMALL, "training.max_updates=3"], {}
    sharded = [*small, "backend=fsdp", "backend.shard_modules=[Linear]"]
    jobs["forward"] = [*sharded, "model.habit='needs distinct samples'"]
    jobs["backward"] = [*sharded, "model.habit='fails backward'"]
    jobs["by-hand"] = [*sharded, f"{KEY}=6"]
    jobs["full"] = [*small, f"training.batch_size={10**9}", "model.norm=true"]
    jobs["all"] = [*small, "training.batch_size=64", "model.norm=true"]
    jobs["compared"] = [*sharded, IN_BATCH]
    jobs["one-fails"] = [*sharded, "model.habit='fails on one worker'"]
    outcomes = run_jobs(tmp_path, 2, jobs, deadline=240)
    assert all(own["code"] and "ValueError" in own["error"] for own in outcomes.pop("one-fails"))
    for outcome in outcomes.values():
        assert_finished(outcome)
    for name in ("forward", "backward"):
        assert "A trial of 2 samples of train failed" in runs.log_of(tmp_path / name)
        assert runs.gap(tmp_path / name, tmp_path / "by-hand") == 0
    assert size_of(tmp_path / "full") == 32
    assert runs.gap(tmp_path / "full", tmp_path / "all") == 0
    assert "It sees each worker's 6 samples alone" in runs.log_of(tmp_path / "compared")


@pytest.mark.slow
@pytest.mark.ranks
def test_the_saved_config_of_three_workers_repeats_the_run_on_one(tmp_path):
    words = [*NOISY, "training.batch_size=24", "training.max_updates=20", "dataset.size=93"]
    assert_finished(run_jobs(tmp_path, 3, {"three": [f"config={HUNGRY}", *words]}, deadline=240)["three"])
    runs.train(tmp_path / "one", config=shutil.copy(tmp_path / "three" / "config.yaml", tmp_path / "copy.yaml"))
    assert size_of(tmp_path / "three") == size_of(tmp_path / "one") == 8
    assert runs.gap(tmp_path / "three", tmp_path / "one") < 1e-5
    runs.assert_same_history(tmp_path / "one", tmp_path / "three")
