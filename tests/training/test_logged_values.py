"""Values and pictures of one's own, against what the samples' ids say they must be."""

import re
from pathlib import Path
from statistics import mean

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framework
from framework.cli import lockstep
from framework.evaluation.pictures import as_pictures
from tests.support import runs
from tests.support.launches import lab_command
from tests.support.ranks import assert_finished, run_jobs
from tests.support.warm_train import NO_UNLOADING

MODEL = "model={_target_:lab.logged.Telling}"
JOB = [MODEL, "callbacks.teller={_target_:lab.logged.Teller}", "training.max_updates=30"]


def rows(run, split):
    return {row["update"]: row for row in runs.history(run) if row["split"] == split}


def pictures(run):
    return {path.name: path.read_bytes() for path in Path(run, "pictures").iterdir()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    loggers = "{tensorboard:{_target_:framework.training.TensorBoard},own:{_target_:lab.logged.Recorder}}"
    runs.train(run := tmp_path_factory.mktemp("logged") / "run", *JOB, f"loggers={loggers}")
    return run


def test_each_value_is_the_mean_over_the_samples_or_updates_that_gave_it(reference):
    seen, before = runs.samples_by_update(reference), 0
    assert list(rows(reference, "train")) == [7, 14, 21, 28, 30]
    for update, row in rows(reference, "train").items():
        updates, before = range(before + 1, update + 1), update
        ids = [number for own in updates for number in seen[own][0]]
        rare = [number for number in ids if number % 25 == 7]
        assert (row["id"], row["log/loss"], row["accuracy"]) == pytest.approx([mean(ids)] * 3)
        assert row["odd"] == pytest.approx(mean(number for number in ids if number % 2))
        assert row.get("rare") == (pytest.approx(mean(rare)) if rare else None)
        assert (row["half"], row["last"], row["tenth"]) == pytest.approx((0.5, mean(updates), mean(updates) / 10))
        assert ("starts" in row, row.get("broken")) == (update == 7, None)
    val = rows(reference, "val")[20]
    assert (val["id"], val["log/accuracy"], val["rare"], val["distance"]) == pytest.approx((50, 50, 44.5, 0))
    assert val["accuracy"] < 1
    assert val["broken"] is None
    assert runs.result(reference)["end"] == {"final": 16520.4}
    assert runs.result(reference)["test"]["distance"] == 10


def test_they_reach_the_screen_the_loggers_and_the_report(reference):
    assert re.search(r"train  loss .*grad_norm .*  half 0.5 .*  last 11 ", runs.log_of(reference))
    assert "final 16,520" in runs.log_of(reference)
    told = [event["row"] for event in runs.events(reference, "row")]
    assert [row.keys() for row in told] == [row.keys() for row in runs.history(reference)]
    shown = {(own["update"], own["split"]): set(own["names"]) for own in runs.events(reference, "pictures")}
    assert shown[10, "train"] == {"of/last"}
    assert shown[20, "val"] >= {"first", "grid", "confusion"}
    speeds = runs.json_lines(reference / "speed.jsonl")
    assert [own["update"] for own in runs.events(reference, "speed")] == [row["update"] for row in speeds]
    assert speeds[-1]["update"] == 30
    assert 0.05 < speeds[-1]["peak_memory_gb"] < 100
    tags = EventAccumulator(str(reference / "tensorboard")).Reload().Tags()
    assert {"id/train", "distance/val", "grad_norm/train", "peak_memory_gb/speed"} <= set(tags["scalars"])
    assert {"of/last/train", "grid/val", "first/test"} <= set(tags["images"])
    assert Image.open(reference / "pictures" / "00000020-val-first.png").getpixel((0, 0)) == (7, 7, 7)
    assert lockstep.main(["report", str(reference), "--trust"]) == 0
    page = (reference / "report.html").read_text()
    assert all(text in page for text in ("of/last", "tenth", "grad_norm", "samples_per_second"))


def test_a_resume_changes_no_digit_and_no_picture(reference):
    for update in (10, 24):
        runs.interrupt("run", update, *JOB)
    runs.train("run", *JOB)
    assert runs.history("run") == runs.history(reference)
    assert pictures("run") == pictures(reference)


def test_early_stopping_watches_a_callbacks_value_and_the_result_keeps_it_after_a_resume():
    words = [*JOB, "training.evaluation_interval=5", "training.early_stop={metric:distance,mode:min,patience:1}"]
    runs.interrupt("run", 22, *words)
    result = runs.train("run", *words)
    assert runs.status("run")["update"] == 25
    assert result["val"]["distance"] == 0
    with pytest.raises(framework.ConfigError, match=r"no metric 'distance'.* set training.early_stop.mode"):
        runs.train("other", *words, "training.early_stop.mode=auto")


def test_graphs_replay_them():
    words = [MODEL, "model.rare=false", "training.max_updates=14"]
    runs.train("eager", *words)
    runs.train("graph", *words, "training.cuda_graph=true")
    assert "Recorded a CUDA graph" in runs.log_of("graph")
    assert "without CUDA graphs" not in runs.log_of("graph")
    runs.assert_same_history("graph", "eager")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_gradient_norm_is_unscaled_and_taken_before_clipping(precision):
    words = ["training.max_updates=7", f"training.precision={precision}"]
    runs.train("free", *words, "callbacks.norms={_target_:lab.logged.Norms}")
    assert rows("free", "train")[7]["grad_norm"] == pytest.approx(runs.events("free", "norm")[-1]["norm"], rel=1e-5)
    runs.train("clipped", *words, "training.clip_norm=1e-4")
    assert rows("clipped", "train")[7]["grad_norm"] > 0.1


def test_a_metric_may_need_no_targets():
    result = runs.train("run", "training.max_updates=1", "metrics.largest={_target_:lab.logged.Largest}")
    runs.train("run", "run_type=predict", "prediction.split=val", config="run/config.yaml")
    rows = runs.json_lines("run/predictions/val.jsonl")
    assert result["val"]["largest"] == pytest.approx(max(max(row["scores"]) for row in rows))


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ("many", r'output\["log"\]\["each"\] is a Tensor of shape \[4\], and must be one number'),
        ("text", "is a str, and must be one number"),
        ("key", "has the key 3"),
        ("bare", "takes a dict from names to values"),
    ],
)
def test_what_is_no_named_number_is_refused(flaw, said):
    with pytest.raises(framework.ConfigError, match=said):
        runs.train("run", MODEL, f"model.flaw={flaw}")


def test_pictures_come_in_the_usual_forms():
    given = {"signed": torch.tensor([[-1.0, 1.0]]), "last": torch.ones(5, 4, 3).numpy(), "plot": Figure((2, 1), 50)}
    found = as_pictures(given, "callbacks", "here")
    assert (found["signed"].getpixel((0, 0)), found["signed"].getpixel((255, 0))) == ((0, 0, 0), (255, 255, 255))
    assert (found["last"].size, found["plot"].size) == ((208, 260), (100, 50))
    with pytest.raises(framework.ConfigError, match=r"has a Tensor of shape \[5, 5, 5\] under 'cube'"):
        as_pictures({"cube": torch.ones(5, 5, 5)}, "callbacks", "here")


def test_a_gan_shows_its_samples():
    framework.train("digits_gan", ["env.save_dir=run", "training.max_updates=2", "loggers.tensorboard=null"])
    assert min(Image.open("run/pictures/00000002-val-samples.png").size) > 100


@pytest.mark.slow
@pytest.mark.ranks
def test_ranks_give_the_values_and_pictures_of_one_process(reference, tmp_path):
    exact, lonely = [*JOB, "training.deterministic=true"], "callbacks.teller={_target_:lab.logged.Lonely}"
    jobs = {"ddp": JOB, "fsdp": [*JOB, "backend=fsdp"], "exact": exact}
    jobs["lonely"] = [lonely, "backend=fsdp", "distributed.timeout=30"]
    outcomes = run_jobs(tmp_path, 3, jobs)
    assert_finished(outcomes["ddp"] + outcomes["fsdp"] + outcomes["exact"])
    assert all("a sharded tensor, which every rank must log" in own["error"] for own in outcomes["lonely"]), outcomes
    runs.train("alone", *exact)
    assert runs.history(tmp_path / "exact") == runs.history("alone")
    runs.assert_same_history(tmp_path / "ddp", reference)
    assert pictures(tmp_path / "ddp") == pictures(tmp_path / "fsdp") == pictures(reference)
    for update, row in rows(reference, "train").items():
        assert rows(tmp_path / "ddp", "train")[update]["tenth"] == row["tenth"]
        found = rows(tmp_path / "fsdp", "train")[update]
        assert found == pytest.approx({name: row[name] for name in found}, abs=1e-4)
        assert found.keys() == row.keys()


@pytest.mark.slow
def test_a_rescue_keeps_what_the_lost_rank_had_logged(reference, start, warm, tmp_path):
    run, words = tmp_path / "run", [*JOB, "launcher.nproc_per_node=2"]
    for fault, update in {"KILL:1:forward:13": 12, "KILL:0:train:14": 14, "KILL:0:evaluated:20": 20}.items():
        command = lab_command(start, run, *words, program=[warm], fault=fault)
        assert f"has saved update {update}." in command.expect(1, deadline=120)
    lab_command(start, run, *words, program=[warm], env=NO_UNLOADING).expect(0)
    runs.assert_same_history(run, reference)
