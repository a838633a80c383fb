"""What a command may do to a folder that already holds something."""

import json
import os
import shutil
import subprocess
import threading
import time
from dataclasses import asdict

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framework
from framework.errors import ConfigError, DataError, LockstepError
from framework.run_folder.lock import LockOwner, RunLock
from framework.run_folder.status import read_status
from framework.utils.files import RunFolder, write_json
from tests.support import runs

SHORT = "training.max_updates=10"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".live" not in path.parts
    }


def test_what_a_finished_run_holds(run, tmp_path):
    shutil.copytree(runs.LAB, tmp_path / "lab")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "lab"], ["commit", "-qm", "Add the lab"]):
        subprocess.run([*git, *words], check=True)
    measured = runs.train(
        run, "loggers.tensorboard._target_=framework.training.TensorBoard", config="lab/configs/noisy.yaml"
    )
    assert measured == runs.result(run)
    assert {split: values["num_samples"] for split, values in measured.items()} == {"val": 101, "test": 81}
    assert runs.status(run).items() >= {"state": "finished", "update": 50, "world_size": 1, "error": None}.items()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert not {"launcher", "run_type"} & saved.keys()
    assert "resume" not in saved["checkpoint"]
    assert all(os.path.isabs(path) for name, path in saved["env"].items() if name.endswith("_dir"))
    assert list(runs.weights(run)) == ["body.0.bias", "body.0.weight", "head.bias", "head.weight"]
    (start,) = json.loads((run / "run.json").read_text())["starts"]
    assert start["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert torch.__version__.startswith(start["packages"]["torch"])
    assert start["command"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("accuracy/val")] == [20, 40, 50]


def test_a_finished_run_trains_nothing_and_shows_its_result(run, capsys):
    first = runs.train(run, SHORT)
    before = contents(run)
    assert runs.train(run, SHORT, "backend=ddp", "launcher.nproc_per_node=2") == runs.train(run, SHORT) == first
    assert contents(run) == before
    assert "This run has finished" in capsys.readouterr().out


def test_an_extended_run_equals_one_that_was_long_from_the_start(run, tmp_path, capsys):
    by_epochs = ["training.max_updates=null", "training.evaluation_interval=null", "scheduler=constant"]
    runs.train(run, *by_epochs, "training.max_epochs=1")
    run = run.rename(tmp_path / "moved")
    framework.train(run / "config.yaml", ["training.max_epochs=3"])
    runs.train(tmp_path / "long", *by_epochs, "training.max_epochs=3")
    assert runs.gap(run, tmp_path / "long") == 0
    assert all(row in runs.history(run) for row in runs.history(tmp_path / "long"))
    assert "Warning" not in capsys.readouterr().err
    with pytest.raises(ConfigError, match="max_epochs: was 3, is 2"):
        framework.train(run / "config.yaml", ["training.max_epochs=2"])


def test_extending_a_decay_warns_and_follows_the_longer_schedule(run, tmp_path, capsys):
    decay = ["scheduler=warmup_linear", "scheduler.warmup_updates=0"]
    runs.train(run, *decay, SHORT)
    runs.train(run, *decay, "training.max_updates=20")
    assert "The schedule has changed: the next update's rate was 0, and is 0.05" in capsys.readouterr().err
    assert runs.samples_by_update(run)[16][1] == pytest.approx(0.025)


def test_other_settings_are_refused_forced_or_started_over(run):
    runs.interrupt(run, 4, SHORT)
    before = contents(run)
    with pytest.raises(ConfigError, match=r"optimizer\.lr: was 0\.1, is 0\.2\n  training\.seed: was 0, is 1\n"):
        runs.train(run, SHORT, "optimizer.lr=0.2", "training.seed=1")
    assert contents(run) == before
    runs.train(run, SHORT, "optimizer.lr=0.2", "checkpoint.resume=force")
    assert [rate for _, rate in runs.samples_by_update(run).values()] == [0.1] * 4 + [0.2] * 6
    for aside in ("run.old", "run.old-2"):
        before = contents(run)
        runs.train(run, SHORT, "checkpoint.resume=false")
        assert contents(run.with_name(aside)) == before
    assert [event["update"] for event in runs.events(run, "start")] == [0, 4, 0, 0]


def test_changed_project_code_is_refused_but_a_comment_is_no_change(run, tmp_path):
    parts = shutil.copytree(runs.LAB, tmp_path / "lab") / "parts.py"
    runs.train(run, SHORT, config="lab/configs/noisy.yaml")
    parts.write_text("# A comment.\n" + parts.read_text(), newline="\r\n")
    (tmp_path / "lab" / "plot.py").write_text("unrelated = 1")
    runs.train(run, SHORT, config="lab/configs/noisy.yaml")
    parts.write_text(parts.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    with pytest.raises(ConfigError, match=r"lab/parts\.py: the code has changed"):
        runs.train(run, SHORT, config="lab/configs/noisy.yaml")


def test_files_of_the_users_are_never_overwritten(run):
    run.mkdir()
    (run / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="is not a run folder"):
        runs.train(run, "checkpoint.resume=false")
    assert [path.read_text() for path in run.iterdir()] == ["mine"]


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(run):
    runs.train(run, SHORT)
    shutil.rmtree(run / "checkpoints")
    assert runs.train(run, SHORT) == runs.result(run)
    with pytest.raises(ConfigError, match="no checkpoint to continue from"):
        runs.train(run)


def test_an_evaluation_on_other_data_or_weights_writes_under_eval(run):
    trained = runs.train(run, "training.checkpoint_interval=25")
    assert framework.train(run / "config.yaml", ["run_type=test"]) == {"test": trained["test"]}
    before = contents(run)
    other_data = framework.train(run / "config.yaml", ["run_type=test", "dataset.test_size=33"])
    earlier = framework.train(
        run / "config.yaml", ["run_type=val", "checkpoint.init_from=run/checkpoints/update-00000025"]
    )
    assert other_data["test"]["num_samples"] == 33
    assert earlier["val"] == runs.train(run.with_name("half"), "training.max_updates=25")["val"]
    for evaluation in (other_data, earlier):
        assert evaluation.save_dir.parent == run / "eval"
        assert runs.result(evaluation.save_dir) == evaluation
    assert contents(run).items() >= before.items()


def test_evaluating_what_was_never_trained_is_refused(run):
    with pytest.raises(ConfigError, match="there is no run in"):
        runs.train(run, "run_type=test")
    assert not run.exists()


def test_a_later_format_is_refused_by_name(run):
    runs.train(run, SHORT)
    write_json(run / "run.json", {"format_version": 99})
    with pytest.raises(DataError, match=r"format version 99.*Upgrade"):
        runs.train(run, SHORT)


def hold_from_another_host(run, timeout):
    path = RunFolder(run).live / "hold.json"
    write_json(path, asdict(LockOwner("theirs", None, "another-host", 1, 0.0, timeout)))
    write_json(RunFolder(run).status, {"state": "running", "update": 0})
    return path


def test_a_dead_jobs_hold_expires_and_its_run_shows_as_lost(run):
    hold_from_another_host(run, timeout=1)
    assert read_status(RunFolder(run))["state"] == "running"
    began = time.time()
    lock = RunLock(RunFolder(run), 60, None)
    lock.take()
    assert time.time() - began > 0.5
    lock.release()
    assert read_status(RunFolder(run))["state"] == "lost"


@pytest.mark.parametrize("skew", [3600, -3600])
def test_the_file_servers_clock_alone_decides_whether_a_hold_has_expired(run, monkeypatch, skew):
    path, now = hold_from_another_host(run, timeout=60), time.time()
    monkeypatch.setattr(time, "time", lambda: now + skew)
    assert read_status(RunFolder(run))["state"] == "running"
    os.utime(path, (now - 61, now - 61))
    assert read_status(RunFolder(run))["state"] == "lost"


def test_a_live_job_on_another_host_keeps_its_hold(run):
    heartbeat = threading.Timer(0.5, hold_from_another_host(run, timeout=60).touch)
    heartbeat.start()
    with pytest.raises(ConfigError, match="pid 1 on another-host"):
        RunLock(RunFolder(run), 60, None).take()
    heartbeat.join()


def test_a_job_that_lost_its_hold_may_not_save(run):
    first, second = RunLock(RunFolder(run), 60, "elastic"), RunLock(RunFolder(run), 60, "elastic")
    first.take()
    second.take()
    with pytest.raises(LockstepError, match="no longer holds"):
        first.renew()
    first.release()
    second.renew()


def test_changed_data_is_refused_unless_forced(run, tmp_path):
    (tmp_path / "files").mkdir()
    for number in range(60):
        (tmp_path / "files" / str(number)).write_text("1")
    words = ["dataset={_target_:lab.parts.Listing,root:files}", "training.max_updates=null", "training.max_epochs=2"]
    runs.interrupt(run, 4, *words)
    for number in range(20, 60):
        (tmp_path / "files" / str(number)).unlink()
    with pytest.raises(ConfigError, match="the train split had 60 samples, and has 20"):
        runs.train(run, *words)
    runs.train(run, *words, "checkpoint.resume=force")
    assert (runs.status(run)["state"], runs.status(run)["update"]) == ("finished", 6)


def test_a_forced_resume_that_does_not_fit_loses_nothing(run):
    trained = runs.train(run, SHORT)
    config = (run / "config.yaml").read_text()
    with pytest.raises(ConfigError, match="does not fit the model"):
        runs.train(run, SHORT, "model.norm=true", "checkpoint.resume=force")
    assert (run / "config.yaml").read_text() == config
    assert runs.train(run, SHORT) == trained


def test_another_data_folder_counts_as_other_data(run):
    runs.train(run, SHORT)
    assert framework.train(run, ["run_type=test", "env.data_dir=other"]).save_dir.parent == run / "eval"


def test_only_a_raised_or_exchanged_limit_extends(run, capsys):
    runs.train(run, SHORT)
    runs.train(run, SHORT)
    assert "config.yaml training.max_updates=N" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="max_epochs: was None, is 9"):
        framework.train(run, ["training.max_epochs=9"])
    framework.train(run, ["training.max_epochs=2", "training.max_updates=null"])
    assert runs.status(run)["update"] == 16


def test_a_checkpoint_that_is_named_directly_is_checked(tmp_path):
    runs.train(tmp_path / "first", "training.max_updates=1")
    (checkpoint,) = (tmp_path / "first" / "checkpoints").iterdir()
    manifest = checkpoint / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(framework.DataError, match="Upgrade Lockstep"):
        runs.train(tmp_path / "second", f"checkpoint.init_from={checkpoint}")


@pytest.mark.parametrize("model", ["{_target_:lab.parts.Net,norm:true}", "{_target_:lab.parts.Awkward}"])
def test_a_model_that_is_written_in_parts_is_the_one_that_the_library_writes(model, monkeypatch):
    words = [f"model={model}", "training.max_updates=2"]
    runs.train("whole", *words)
    monkeypatch.setattr("framework.checkpoint.export.BYTES_AT_ONCE", 100)
    runs.train("parts", *words)
    torch.testing.assert_close(runs.weights("parts"), runs.weights("whole"), rtol=0, atol=0)
